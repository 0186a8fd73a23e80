/* Every program in the driver root. It hands its command line to the kernel process and then does as it
   is told, so it starts in a millisecond and needs no Python where it runs. */
#include "wire.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* Replies with these codes are instructions (kernel/programs/invocation.py); any other is the exit status. */
enum { PRINT = -1, COMPLAIN = -2, READ_INPUT = -3, DETACH = -4, SERVE = -5, START_SERVER = -6 };

static const char *program;
static const char **request; /* a verb, standard input, the program's name and its arguments */
static int connection;
static int waiting_parent = -1;
static int forwarding_input;

static void fail(const char *reason)
{
    fprintf(stderr, "%s: %s\n", program, reason);
    exit(strcmp(program, "nvidia-smi") == 0 ? 9 : 1);
}

static void connect_and_ask(void)
{
    connection = strcmp(program, "nvidia-cuda-mps-control") == 0 ? wire_connect_through_mps() : wire_connect();
    if (connection < 0 || wire_send(connection, request) != 0)
        fail("cannot communicate with the NVIDIA driver: it is not loaded");
}

static void ask_again_with_input(void)
{
    char *input = NULL;
    size_t room = 0;
    request[0] = "run-with-input";
    request[1] = getdelim(&input, &room, '\0', stdin) > 0 ? input : "";
    wire_send(connection, request);
}

/* The child asks again, since the kernel process knows a daemon by the pid on its connection. */
static void detach(void)
{
    int ready[2];
    char byte;
    close(connection);
    pid_t child = pipe2(ready, O_CLOEXEC) == 0 ? fork() : -1;
    if (child < 0)
        fail(strerror(errno));
    close(ready[child ? 1 : 0]);
    if (child)
        exit(read(ready[0], &byte, 1) == 1 ? 0 : 1);
    setsid();
    waiting_parent = ready[1];
    request[0] = "run-detached";
    connect_and_ask();
}

/* Whoever reads a pipe that we inherited must not wait for us. */
static void close_streams(void)
{
    int nothing = open("/dev/null", O_RDWR | O_CLOEXEC);
    for (int stream = 0; stream <= STDERR_FILENO; stream++)
        dup2(nothing, stream);
}

static void become_daemon(void)
{
    forwarding_input = waiting_parent < 0;
    if (forwarding_input)
        return;
    close_streams();
    if (write(waiting_parent, "", 1) != 1)
        exit(1);
    close(waiting_parent);
}

static void start_server(const char *ticket)
{
    char path[PATH_MAX] = "";
    signal(SIGCHLD, SIG_IGN);
    if (fork() != 0)
        return;
    close_streams();
    if (readlink("/proc/self/exe", path, sizeof path - sizeof "server") > 0) {
        strcpy(strrchr(path, '/'), "/nvidia-cuda-mps-server");
        execl(path, "nvidia-cuda-mps-server", ticket, NULL);
    }
    _exit(1);
}

/* A daemon in the foreground takes commands on standard input; an empty message means that it ended. */
static void forward_input_until_reply(void)
{
    struct pollfd sources[] = {{.fd = connection, .events = POLLIN}, {.fd = STDIN_FILENO, .events = POLLIN}};
    while (forwarding_input && !sources[0].revents) {
        char text[4096] = "";
        if (poll(sources, 2, -1) > 0 && sources[1].revents) {
            forwarding_input = read(STDIN_FILENO, text, sizeof text - 1) > 0;
            wire_send(connection, WORDS("daemon-input", text));
        }
    }
}

int main(int argc, char **argv)
{
    program = basename(argv[0]);
    request = calloc(argc + 3, sizeof *request);
    if (!request)
        fail(strerror(errno));
    memcpy(request + 2, argv, argc * sizeof *argv);
    request[0] = "run", request[1] = "", request[2] = program;
    wire_locate("/proc/self/exe", 2);
    connect_and_ask();
    for (;;) {
        forward_input_until_reply();
        struct reply reply = wire_receive(connection);
        switch (reply.code) {
        case WIRE_BROKEN: fail("the NVIDIA driver went away"); break;
        case PRINT: fputs(reply.data, stdout); fflush(stdout); break;
        case COMPLAIN: fputs(reply.data, stderr); break;
        case READ_INPUT: ask_again_with_input(); break;
        case DETACH: detach(); break;
        case SERVE: become_daemon(); break;
        case START_SERVER: start_server(reply.data); break;
        default: return reply.code;
        }
        free(reply.data);
    }
}
