/*
 * An OCI createRuntime hook: gpufrac-hook SOCKET WAIT_SECONDS CLAIM_UID SHARE_INDEX
 *
 * Passes its arguments and the container's state (stdin) to the plugin, and succeeds only if the plugin
 * answers "ok". It runs on the host at every container start, so it is static and does nothing else.
 */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/time.h>
#include <sys/un.h>
#include <time.h>
#include <unistd.h>

/* The state carries the pod's annotations, which Kubernetes caps at 256 KiB. */
static char request[1 << 20];
static char reply[4096];

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec / 1e9;
}

/* Reads until the end of the input or of the buffer. Returns the length, or -1. */
static ssize_t read_all(int fd, char *buffer, size_t size) {
    size_t length = 0;
    while (length < size) {
        ssize_t count = read(fd, buffer + length, size - length);
        if (count == 0) break;
        if (count < 0 && errno != EINTR) return -1;
        if (count > 0) length += (size_t)count;
    }
    return (ssize_t)length;
}

static int send_all(int fd, const char *data, size_t length) {
    while (length > 0) {
        ssize_t count = send(fd, data, length, MSG_NOSIGNAL);
        if (count < 0 && errno != EINTR) return -1;
        if (count > 0) data += count, length -= (size_t)count;
    }
    return 0;
}

/* One attempt. Returns 1 if a whole line came back, which is then in `reply` without its newline. */
static int ask(const struct sockaddr_un *address, size_t length, double seconds) {
    struct timeval timeout = {.tv_sec = (time_t)seconds + 1};
    ssize_t received = -1;
    int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (fd < 0) return 0;
    setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &timeout, sizeof timeout);
    setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &timeout, sizeof timeout);
    if (connect(fd, (const struct sockaddr *)address, sizeof *address) == 0 &&
        send_all(fd, request, length) == 0 && shutdown(fd, SHUT_WR) == 0)
        received = read_all(fd, reply, sizeof reply);
    close(fd);
    if (received <= 0 || reply[received - 1] != '\n') return 0;
    reply[received - 1] = '\0';
    return 1;
}

int main(int argc, char **argv) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    if (argc != 5 || strlen(argv[1]) >= sizeof address.sun_path) {
        fputs("usage: gpufrac-hook SOCKET WAIT_SECONDS CLAIM_UID SHARE_INDEX < OCI_STATE\n", stderr);
        return 2;
    }
    strcpy(address.sun_path, argv[1]);
    double deadline = now() + atof(argv[2]);

    size_t header = (size_t)snprintf(request, sizeof request, "gpufrac-hook/1 %.64s %.8s\n", argv[3], argv[4]);
    ssize_t state = read_all(STDIN_FILENO, request + header, sizeof request - header);
    if (state < 0 || header + (size_t)state == sizeof request) {
        fputs("gpufrac: the container's state is unreadable or larger than 1 MiB\n", stderr);
        return 1;
    }

    /* The plugin may be restarting, and asking twice does no harm. */
    while (!ask(&address, header + (size_t)state, deadline - now())) {
        if (now() >= deadline) {
            fprintf(stderr,
                    "gpufrac: the node's plugin did not answer within %s s, so the container's GPU memory "
                    "limit is not set and it must not start: check the gpufrac plugin on this node\n",
                    argv[2]);
            return 1;
        }
        usleep(50000);
    }
    if (strcmp(reply, "ok") == 0) return 0;
    fprintf(stderr, "gpufrac: %s\n", reply);
    return 1;
}
