/*
 * The packets of gdb that QEMU's stub must not see during a replay
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "cp/checkpoint/engine/engine.h"
#include "exec/gdbstub.h"
#include "gdbstub/commands.h"
#include "gdbstub/enums.h"
#include "gdbstub/internals.h"
#include "qapi/error.h"
#include "qapi/qapi-commands-misc.h"
#include "qemu/cutils.h"
#include "qemu/error-report.h"
#include "system/runstate-action.h"
#include "internal.h"

#define MAX_OUTPUT 1024 /* in one packet */

#define NO_WRITES \
    "A replay cannot be changed; use 'monitor leave-cp-replay' to run on live"

static struct {
    bool attached;
    enum { NOTHING, A_STOP, THE_MONITOR } awaits;
    bool interrupted; /* no stop has answered gdb's Ctrl-C yet */
    CpSearch last; /* the last move, if that was a search with a match */
    CPUState *resumes; /* Hc has chosen this vCPU alone; or NULL */

    /* The last move, if it was a step back of that vCPU */
    struct {
        CPUState *cpu;
        CpPlace from;
        vaddr pc;
    } lone_step;
} gdb;

bool cp_gdb_attached(void)
{
    return gdb.attached;
}

static void print(const char *text)
{
    for (size_t at = 0, size = strlen(text); at < size; at += MAX_OUTPUT) {
        g_autoptr(GString) packet = g_string_new("O");

        gdb_memtohex(packet, (const uint8_t *)text + at,
                     MIN(size - at, MAX_OUTPUT));
        gdb_put_packet(packet->str);
    }
}

static void print_error(const Error *err)
{
    g_autofree char *line = g_strconcat(error_get_pretty(err), "\n", NULL);

    print(line);
}

/* Stops */

/* @why is empty, or a field such as "watch:1000;". */
static void send_stop(int signal, CPUState *cpu, const char *why)
{
    g_autoptr(GString) packet = g_string_new(NULL);

    g_string_printf(packet, "T%02xthread:", signal);
    gdb_append_thread_id(cpu, packet);
    g_string_append_printf(packet, ";%s", why);
    gdb.interrupted &= signal != GDB_SIGNAL_INT;
    gdb_set_stop_cpu(cpu);
    gdb_put_packet(packet->str);
}

/* A stop names one watchpoint, so a step that hits several takes as many. */
static bool send_watchpoint(CPUState *cpu)
{
    g_autofree char *why = NULL;
    CpPoint hit;

    if (!cp_points_next_match(&hit)) {
        return false;
    }
    why = g_strdup_printf("%swatch:%" VADDR_PRIx ";",
                          hit.accesses == BP_MEM_ACCESS ? "a" :
                          hit.accesses == BP_MEM_READ ? "r" : "", hit.address);
    send_stop(GDB_SIGNAL_TRAP, cpu, why);
    return true;
}

static void report(CpOutcome outcome, const CpSearch *search)
{
    CPUState *cpu = search->only ?: search->steps ?: gdbserver_state.g_cpu;

    if (outcome == CP_AT_END) {
        send_stop(GDB_SIGNAL_TRAP, cpu, search->backwards ? "replaylog:begin;"
                                                          : "replaylog:end;");
    } else if (outcome == CP_INTERRUPTED) {
        send_stop(GDB_SIGNAL_INT, search->only ?: cp_replay_vcpu(), "");
    } else if (outcome == CP_FAILED) {
        send_stop(GDB_SIGNAL_0, cpu, "");
    } else if (!send_watchpoint(search->cpu)) {
        send_stop(GDB_SIGNAL_TRAP, search->cpu, "");
    }
}

bool cp_gdb_moved(CpOutcome outcome, const CpSearch *search, const Error *err)
{
    g_autofree char *position = NULL;
    int awaits = gdb.awaits;

    gdb.awaits = NOTHING;
    gdb.last = search && outcome == CP_ARRIVED ? *search : (CpSearch) {};
    if (!search || !search->backwards || outcome != CP_ARRIVED) {
        gdb.lone_step.cpu = NULL;
    }
    /* gdb gives up on a monitor command at Ctrl-C, and interrupts it later. */
    if (awaits == NOTHING ||
        (awaits == THE_MONITOR && outcome == CP_INTERRUPTED)) {
        return false;
    }
    if (err) {
        print_error(err);
    }
    if (awaits == A_STOP) {
        report(outcome, search);
        return true;
    }
    position = cp_travel_describe(NULL);
    print(position ?: "");
    /* No packet can tell gdb that what it has read is out of date. */
    print(cp_travelling ? "For gdb to see it: 'maintenance flush register-"
                          "cache', 'maintenance flush dcache', and set any "
                          "watchpoint again\n"
                        : "The guest is live now; 'continue' runs it\n");
    gdb_put_packet("OK");
    return true;
}

/* Resuming */

/* The vCPU of an id such as p1.2 or 2; NULL for one that means all, or any. */
static CPUState *parse_thread(const char *id)
{
    const char *dot = strchr(id, '.');
    int number;

    if (qemu_strtoi(dot ? dot + 1 : id, NULL, 16, &number) || number < 1) {
        return NULL;
    }
    return qemu_get_cpu(number - 1);
}

static void resume(CpSearch search)
{
    if (cp_travel_moves()) {
        gdb_put_packet("E.The monitor has set the replay running");
    } else if (gdb.interrupted) {
        send_stop(GDB_SIGNAL_INT, search.only ?: gdbserver_state.g_cpu, "");
    } else if (!gdb.last.found || gdb.last.backwards != search.backwards ||
               (search.only && search.only != gdb.last.cpu) ||
               !send_watchpoint(gdb.last.cpu)) {
        gdb.awaits = A_STOP;
        cp_travel_search_soon(search);
    }
}

/* The log says which vCPUs run.  gdb only chooses what it wants to hear of. */
static void handle_actions(const char *list)
{
    g_auto(GStrv) actions = g_strsplit(list, ";", -1);
    CpSearch search = {};

    for (int i = 0; actions[i]; i++) {
        const char *colon = strchr(actions[i], ':');
        CPUState *cpu = colon ? parse_thread(colon + 1) : NULL;

        if (g_ascii_tolower(*actions[i]) == 's' && !search.steps) {
            search.steps = cpu ?: gdbserver_state.g_cpu;
        }
        search.only = i == 0 ? cpu : NULL;
    }
    resume(search);
}

/*
 * To leave a breakpoint whose condition is false, gdb takes it out, steps that
 * vCPU alone, and puts it back.  The step may lead back over whole slices of
 * the other vCPUs, so the search that follows has to cover those as well.
 */
static void handle_resume(bool backwards, bool step)
{
    CPUState *cpu = gdb.resumes ?: gdbserver_state.g_cpu;
    CpSearch search = {
        .backwards = backwards, .steps = step ? cpu : NULL, .only = gdb.resumes,
    };

    if (backwards && !step && gdb.lone_step.cpu &&
        cp_points_has_breakpoint(gdb.lone_step.pc)) {
        search.before = gdb.lone_step.from;
    }
    gdb.lone_step.from = cp_leg_here();
    gdb.lone_step.pc = cpu->cc->get_pc(cpu);
    gdb.lone_step.cpu = step && !cp_points_has_breakpoint(gdb.lone_step.pc)
                        ? gdb.resumes : NULL;
    resume(search);
}

/* Other packets */

static void handle_point(const char *packet)
{
    static const int accesses[] = {
        [GDB_WATCHPOINT_WRITE] = BP_MEM_WRITE,
        [GDB_WATCHPOINT_READ] = BP_MEM_READ,
        [GDB_WATCHPOINT_ACCESS] = BP_MEM_ACCESS,
    };
    CpPoint point;
    unsigned type;
    bool ok = sscanf(packet + 1, "%u,%" SCNx64 ",%" SCNx64, &type,
                     &point.address, &point.size) == 3 &&
              type < ARRAY_SIZE(accesses) && point.size &&
              point.address + point.size - 1 >= point.address;

    if (ok) {
        point.accesses = accesses[type];
        if (*packet == 'Z') {
            cp_points_add(point);
        } else {
            ok = cp_points_remove(point);
        }
    }
    gdb_put_packet(ok ? "OK" : "E22");
}

/* The stub would answer at once, and gdb go on before a seek has ended. */
static void handle_monitor(const char *hex)
{
    g_autoptr(GByteArray) line = g_byte_array_new();
    g_autofree char *output = NULL;

    gdb_hextomem(line, hex, strlen(hex) / 2);
    g_byte_array_append(line, (const uint8_t *)"", 1);
    output = qmp_human_monitor_command((char *)line->data, true,
                                       gdbserver_state.g_cpu->cpu_index, NULL);
    print(output ?: "");
    if (cp_travel_moves()) {
        gdb.awaits = THE_MONITOR;
    } else {
        gdb_put_packet("OK");
    }
}

static void refuse_write(const char *packet)
{
    /* gdb shows the reason only for registers. */
    if (*packet == 'M') {
        warn_report(NO_WRITES);
    }
    gdb_put_packet("E." NO_WRITES);
}

static bool take_packet(const char *packet)
{
    const char *rest;

    if (strstart(packet, "vCont;", &rest)) {
        handle_actions(rest);
    } else if (strstart(packet, "qRcmd,", &rest)) {
        handle_monitor(rest);
    } else if (g_str_equal(packet, "bs") || g_str_equal(packet, "bc")) {
        handle_resume(true, packet[1] == 's');
    } else if (g_str_equal(packet, "s") || g_str_equal(packet, "c") ||
               *packet == 'C') {
        handle_resume(false, *packet == 's');
    } else if (*packet && strchr("GMPsc", *packet)) {
        /* The last two have a new pc. */
        refuse_write(packet);
    } else if (*packet == 'Z' || *packet == 'z') {
        handle_point(packet);
    } else if (*packet == 'D') {
        /* The VM stays here, for the next gdb. */
        cp_points_clear();
        gdb_put_packet("OK");
    } else {
        return false;
    }
    return true;
}

/* It may come between two moves, while gdb tests a condition. */
void cp_gdb_interrupts(void)
{
    gdb.interrupted = cp_travelling;
}

bool cp_gdb_answers_reverse(void)
{
    return cp_history.load;
}

bool cp_gdb_takes_packet(const char *packet)
{
    const char *rest;

    gdb.attached = *packet != 'D';
    if (!cp_travelling) {
        if (*packet != 'b' || !cp_gdb_answers_reverse()) {
            return false;
        }
        gdb_put_packet("E.This VM runs live; only a store that was recorded "
                       "with --exact goes backwards, under qemu-lab replay");
        return true;
    }
    if (strstart(packet, "Hc", &rest)) {
        gdb.resumes = parse_thread(rest);
    } else if (*packet == '?') {
        /* A new gdb has come.  Show it the vCPU that runs next. */
        cp_points_clear();
        gdb.interrupted = false;
        gdb_set_stop_cpu(cp_replay_vcpu());
    } else if (*packet == 'k' || g_str_has_prefix(packet, "vKill")) {
        shutdown_action = SHUTDOWN_ACTION_POWEROFF;
    }
    return take_packet(packet);
}
