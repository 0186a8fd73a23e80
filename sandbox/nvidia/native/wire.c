#include "wire.h"

#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <sys/un.h>
#include <unistd.h>

#define SOCKET_DIRECTORY "run/nvidia-simulator"
#define FIRMWARE_DIRECTORY "lib/firmware/nvidia/*"
#define FIRMWARE "gsp_simulator.bin"
#define SPEC_FILE "etc/nvidia-simulator.json"

/* Empty in a container, where CDI puts the driver's files at their usual places. */
static char root[PATH_MAX];
static char socket_directory[PATH_MAX];
static const char *socket_name = "kernel.sock";

static const char *in_root(char path[PATH_MAX], const char *relative)
{
    return snprintf(path, PATH_MAX, "%s/%s", root, relative) < PATH_MAX ? path : "";
}

static int root_has(const char *relative)
{
    char path[PATH_MAX];
    return access(in_root(path, relative), F_OK) == 0;
}

/* A container that NVIDIA's own toolkit has set up has the socket only under that name. */
static int find_firmware(void)
{
    char pattern[PATH_MAX];
    glob_t found;
    if (glob(in_root(pattern, FIRMWARE_DIRECTORY "/" FIRMWARE), 0, NULL, &found) != 0)
        return 0;
    *strrchr(found.gl_pathv[0], '/') = '\0';
    snprintf(socket_directory, sizeof socket_directory, "%s", found.gl_pathv[0]);
    socket_name = FIRMWARE;
    globfree(&found);
    return 1;
}

void wire_locate(const char *file, int depth)
{
    if (!realpath(file, root))
        root[0] = '\0';
    for (char *slash; depth-- >= 0 && (slash = strrchr(root, '/'));)
        *slash = '\0';
    if (!root_has(SOCKET_DIRECTORY) && find_firmware())
        return;
    /* A hook may have been copied out of the root. */
    if (!root_has(SOCKET_DIRECTORY))
        strcpy(root, "/run/nvidia/driver");
    in_root(socket_directory, SOCKET_DIRECTORY);
}

void wire_locate_library(void)
{
    Dl_info library;
    if (dladdr(root, &library))
        wire_locate(library.dli_fname, 3);
}

static int connect_to(const char *directory, const char *name)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    int room = sizeof address.sun_path;
    if (snprintf(address.sun_path, room, "%s/%s", directory, name) >= room)
        return -1;
    int connection = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    while (connection >= 0 && connect(connection, (struct sockaddr *)&address, sizeof address) != 0) {
        if (errno != EINTR) {
            close(connection);
            return -1;
        }
    }
    return connection;
}

int wire_connect(void)
{
    char path[PATH_MAX];
    int connection = connect_to(socket_directory, socket_name);
    if (connection >= 0)
        return connection;
    /* The root may lie too deep for a socket address. */
    int directory = open(socket_directory, O_PATH | O_CLOEXEC);
    if (directory < 0)
        return -1;
    snprintf(path, sizeof path, "/proc/self/fd/%d", directory);
    connection = connect_to(path, socket_name);
    close(directory);
    return connection;
}

int wire_connect_through_mps(void)
{
    char path[PATH_MAX];
    const char *chosen = getenv("CUDA_MPS_PIPE_DIRECTORY");
    int connection = connect_to(chosen ? chosen : in_root(path, "run/nvidia-mps"), "control");
    if (connection < 0 && !chosen)
        connection = connect_to(in_root(path, "tmp/nvidia-mps"), "control");
    return connection < 0 ? wire_connect() : connection;
}

/* The driver goes by the numbers of a capability's node, which the caller must be able to open. */
static void describe_capabilities(FILE *message)
{
    char pattern[PATH_MAX];
    glob_t found;
    struct stat node;
    if (glob(in_root(pattern, "dev/nvidia-caps/nvidia-cap*"), 0, NULL, &found) != 0)
        return;
    for (char **path = found.gl_pathv; *path; path++)
        if (stat(*path, &node) == 0 && S_ISCHR(node.st_mode) && access(*path, R_OK) == 0)
            fprintf(message, "nvidia-caps%s=%u:%u ", strrchr(*path, '/'), major(node.st_rdev), minor(node.st_rdev));
    globfree(&found);
}

/* The host's driver finds every GPU; a container only those whose nodes it was given. */
static void describe_devices(FILE *message)
{
    char path[PATH_MAX];
    DIR *devices;
    if (root_has(SPEC_FILE)) {
        fputc('*', message);
    } else if ((devices = opendir(in_root(path, "dev")))) {
        for (struct dirent *entry; (entry = readdir(devices));)
            if (strncmp(entry->d_name, "nvidia", 6) == 0)
                fprintf(message, "%s ", entry->d_name);
        closedir(devices);
        describe_capabilities(message);
    }
    fputc('\0', message);
}

static void describe_environment(FILE *message)
{
    for (char **entry = environ; entry && *entry; entry++)
        if (strncmp(*entry, "CUDA_", 5) == 0 || strncmp(*entry, "PATH=", 5) == 0)
            fprintf(message, "%s\n", *entry);
    fputc('\0', message);
}

static int send_all(int connection, const char *data, size_t size)
{
    while (size > 0) {
        ssize_t sent = send(connection, data, size, MSG_NOSIGNAL);
        if (sent < 0 && errno != EINTR)
            return -1;
        if (sent > 0)
            data += sent, size -= sent;
    }
    return 0;
}

static int receive_all(int connection, char *data, size_t size)
{
    while (size > 0) {
        ssize_t received = recv(connection, data, size, 0);
        if (received == 0 || (received < 0 && errno != EINTR))
            return -1;
        if (received > 0)
            data += received, size -= received;
    }
    return 0;
}

int wire_send(int connection, const char *const words[])
{
    char *data;
    size_t size;
    uint32_t length = 0;
    FILE *message = open_memstream(&data, &size);
    if (!message)
        return -1;
    fwrite(&length, sizeof length, 1, message);
    fwrite(root, strlen(root) + 1, 1, message);
    describe_devices(message);
    describe_environment(message);
    for (; *words; words++)
        fwrite(*words, strlen(*words) + 1, 1, message);
    fclose(message);
    length = size - sizeof length;
    memcpy(data, &length, sizeof length);
    int result = send_all(connection, data, size);
    free(data);
    return result;
}

struct reply wire_receive(int connection)
{
    struct reply reply = {0};
    if (receive_all(connection, (char *)&reply, offsetof(struct reply, data)) == 0 &&
        (reply.data = calloc((size_t)reply.length + 1, 1)) &&
        receive_all(connection, reply.data, reply.length) == 0)
        return reply;
    free(reply.data);
    return (struct reply){.code = WIRE_BROKEN};
}

struct reply wire_call(int connection, const char *const words[])
{
    return wire_send(connection, words) == 0 ? wire_receive(connection) : (struct reply){.code = WIRE_BROKEN};
}

int wire_unpack(struct reply reply, void *result, size_t size, int if_broken)
{
    if (reply.code == 0 && result) {
        if (reply.length != size) {
            fprintf(stderr, "simulated driver: %u bytes came for a C type of %zu\n", reply.length, size);
            abort();
        }
        memcpy(result, reply.data, size);
    }
    free(reply.data);
    return reply.code == WIRE_BROKEN ? if_broken : reply.code;
}

const char *wire_number(char text[24], uint64_t value)
{
    snprintf(text, 24, "%" PRIu64, value);
    return text;
}
