/*
 * tokens NEXT [first]: pass numbered UDP tokens on to the address NEXT
 *
 * Nothing is sent again.  So a lost token ends the rounds, and a doubled one
 * keeps coming with the wrong number.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include <arpa/inet.h>
#include <stdio.h>

#define TOKENS 16

typedef struct Token {
    unsigned id;
    unsigned round;
} Token;

static unsigned expected[TOKENS];

static unsigned whole_rounds(void)
{
    unsigned least = -1;

    for (int i = 0; i < TOKENS; i++) {
        least = expected[i] < least ? expected[i] : least;
    }
    return least;
}

int main(int argc, char **argv)
{
    struct sockaddr_in address = { AF_INET, htons(7000) };
    int fd = socket(AF_INET, SOCK_DGRAM, 0);
    unsigned first = argc > 2, wrong = 0;
    Token token;

    if (bind(fd, (struct sockaddr *)&address, sizeof(address))) {
        perror("bind");
        return 1;
    }
    address.sin_addr.s_addr = inet_addr(argv[1]);
    for (token = (Token) { 0 }; first && token.id < TOKENS; token.id++) {
        sendto(fd, &token, sizeof(token), 0, (struct sockaddr *)&address,
               sizeof(address));
    }
    while (recv(fd, &token, sizeof(token), 0) == sizeof(token)) {
        unsigned before = whole_rounds();

        wrong += token.round != expected[token.id]++;
        token.round += first;
        sendto(fd, &token, sizeof(token), 0, (struct sockaddr *)&address,
               sizeof(address));
        if (whole_rounds() > before) {
            printf("<round %u, %u wrong>\n", before, wrong);
            fflush(stdout);
        }
    }
    return 1;
}
