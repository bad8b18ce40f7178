#!/bin/bash
# Completion for qemu-cp and qemu-lab, from their own --help.
#
# SPDX-License-Identifier: GPL-2.0-or-later

_qemu_cp_complete() {
    local word help commands path=()

    for word in "${COMP_WORDS[@]:1:COMP_CWORD-1}" ""; do
        # The arguments after -- are QEMU's, which we do not complete.
        [[ $word != -- ]] || return 0
        if [[ ! ${help-} ]]; then
            help=$("$1" "${path[@]}" --help 2>/dev/null)
            commands=$(sed -nE 's/^ {2,4}([a-z]+)  .*/\1/p' <<<"$help")
        fi
        if [[ $word ]] && grep -qxF -- "$word" <<<"$commands"; then
            path+=("$word")
            help=
        fi
    done
    if [[ $2 == -* ]]; then
        commands=$(grep -oE -- '--[a-z][a-z-]*' <<<"$help" | sort -u)
    fi
    mapfile -t COMPREPLY < <(compgen -W "$commands" -- "$2")
}

complete -o default -F _qemu_cp_complete qemu-cp qemu-lab
