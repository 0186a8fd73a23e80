/* libnvidia-ml.so.1: NVML's ABI over the kernel process, which answers under each function's own name.
   Calls that overlap have a connection each, so one that hangs holds up no other thread. */
#include "wire.h"

#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum {
    SUCCESS = 0,
    UNINITIALIZED = 1,
    INVALID_ARGUMENT = 2,
    INSUFFICIENT_SIZE = 7,
    DRIVER_NOT_LOADED = 9,
    OPERATING_SYSTEM = 17,
    ARGUMENT_VERSION_MISMATCH = 25,
};

typedef struct opaque_device *device_t;
typedef struct { uint64_t total, free, used; } memory_t;
typedef struct { uint32_t version; uint64_t total, reserved, free, used; } memory_v2_t;
typedef struct { char legacy_id[16]; uint32_t domain, bus, device, device_id, subsystem; char id[32]; } pci_t;
typedef struct { uint32_t gpu, memory; } utilization_t;
typedef struct { uint32_t pid; uint64_t used; uint32_t gpu_instance, compute_instance; } process_t;
typedef struct { uint32_t pid; uint64_t time; uint32_t sm, memory, encoder, decoder; } sample_t;
typedef struct { device_t device; uint64_t type, data; uint32_t gpu_instance, compute_instance; } event_t;
typedef struct { uint32_t id, scope; int64_t time, latency; uint32_t type, code; uint64_t value; } field_t;
typedef struct { int connection; pthread_mutex_t lock; } event_set_t;

#define MEMORY_V2 (2 << 24 | sizeof(memory_v2_t))

static atomic_int initialisations;

/* The real library keeps its device open too. A connection speaks for the process and user that made it. */
typedef struct { int connection; pid_t pid; uid_t uid; } line_t;
static _Atomic(line_t *) spare_line;

static void hang_up(line_t *line)
{
    if (line && line->connection >= 0)
        close(line->connection);
    free(line);
}

__attribute__((destructor)) static void drop_spare(void) { hang_up(atomic_exchange(&spare_line, NULL)); }

__attribute__((constructor)) static void load(void)
{
    wire_locate_library();
    pthread_atfork(NULL, NULL, drop_spare); /* Later, the child may have used the descriptor for something else. */
}

/* An idle connection has something to read only once the kernel process has gone. */
static int is_usable(const line_t *line)
{
    struct pollfd idle = {.fd = line->connection, .events = POLLIN};
    return line->pid == getpid() && line->uid == geteuid() && poll(&idle, 1, 0) == 0;
}

static struct reply ask_once(const char *const words[])
{
    line_t *line = atomic_exchange(&spare_line, NULL);
    if (!line || !is_usable(line)) {
        hang_up(line);
        if ((line = malloc(sizeof *line)))
            *line = (line_t){wire_connect(), getpid(), geteuid()};
    }
    struct reply reply = {.code = WIRE_BROKEN};
    if (line && line->connection >= 0)
        reply = wire_call(line->connection, words);
    if (reply.code == WIRE_BROKEN)
        reply.code = DRIVER_NOT_LOADED;
    else
        line = atomic_exchange(&spare_line, line);
    hang_up(line);
    return reply;
}

static int check(int arguments_are_valid)
{
    return initialisations <= 0 ? UNINITIALIZED : arguments_are_valid ? SUCCESS : INVALID_ARGUMENT;
}

static struct reply ask(int arguments_are_valid, const char *const words[])
{
    int code = check(arguments_are_valid);
    return code ? (struct reply){.code = code} : ask_once(words);
}

static int get(void *result, size_t size, const char *const words[])
{
    return wire_unpack(ask(result || !size, words), result, size, DRIVER_NOT_LOADED);
}

static int get_text(char *text, unsigned room, const char *const words[])
{
    struct reply reply = ask(text != NULL, words);
    if (reply.code == SUCCESS && ++reply.length > room) /* the received data ends in a NUL */
        reply.code = INSUFFICIENT_SIZE;
    return wire_unpack(reply, text, room, DRIVER_NOT_LOADED);
}

static int get_list(void *items, unsigned *count, size_t item_size, const char *const words[])
{
    struct reply reply = ask(count != NULL, words);
    if (reply.code == SUCCESS) {
        unsigned room = items ? *count : 0;
        *count = reply.length / item_size;
        if (*count > room)
            reply.code = INSUFFICIENT_SIZE;
    }
    return wire_unpack(reply, items, reply.length, DRIVER_NOT_LOADED);
}

/* For the functions that return several 32-bit numbers, each through a pointer of its own. */
static int get_several(unsigned *const results[], int count, const char *const words[])
{
    unsigned values[4];
    for (int i = 0; i < count; i++)
        if (!results[i])
            return check(0);
    int code = get(values, sizeof values, words);
    for (int i = 0; code == SUCCESS && i < count; i++)
        *results[i] = values[i];
    return code;
}

#define ON(device, ...) WORDS(__func__, NUMBER(device), ##__VA_ARGS__)
#define SYSTEM_GETTER(name, type) \
    int name(type *result) { return get(result, sizeof *result, WORDS(__func__)); }
#define GETTER(name, type) \
    int name(device_t device, type *result) { return get(result, sizeof *result, ON(device)); }

int nvmlInitWithFlags(unsigned flags)
{
    (void)flags;
    int code = wire_unpack(ask_once(WORDS("nvmlInit")), NULL, 0, DRIVER_NOT_LOADED);
    if (code == SUCCESS)
        initialisations++;
    return code;
}

int nvmlInit_v2(void) { return nvmlInitWithFlags(0); }

int nvmlShutdown(void)
{
    int code = check(1);
    if (code == SUCCESS && --initialisations == 0)
        drop_spare();
    return code;
}

const char *nvmlErrorString(int code)
{
    static const char *const texts[] = {
        [0] = "Success", [1] = "Uninitialized", [2] = "Invalid Argument", [3] = "Not Supported",
        [4] = "Insufficient Permissions", [6] = "Not Found", [7] = "Insufficient Size",
        [9] = "Driver Not Loaded", [10] = "Timeout", [13] = "Function Not Found", [15] = "GPU is lost",
        [16] = "GPU requires reset", [17] = "The operating system has blocked the request.",
        [25] = "Argument Version Mismatch", [28] = "GPU not found",
    };
    return (unsigned)code < sizeof texts / sizeof *texts && texts[code] ? texts[code] : "Unknown Error";
}

/* Discovery */

SYSTEM_GETTER(nvmlSystemGetCudaDriverVersion_v2, int)
SYSTEM_GETTER(nvmlDeviceGetCount_v2, unsigned)
GETTER(nvmlDeviceGetIndex, unsigned)
GETTER(nvmlDeviceGetMinorNumber, unsigned)
GETTER(nvmlDeviceGetNumaNodeId, unsigned)
GETTER(nvmlDeviceGetArchitecture, unsigned)
GETTER(nvmlDeviceGetPciInfo_v3, pci_t)
GETTER(nvmlDeviceGetMemoryInfo, memory_t)
GETTER(nvmlDeviceGetComputeMode, unsigned)

int nvmlSystemGetCudaDriverVersion(int *version) { return nvmlSystemGetCudaDriverVersion_v2(version); }
int nvmlSystemGetDriverVersion(char *text, unsigned room) { return get_text(text, room, WORDS(__func__)); }
int nvmlDeviceGetUUID(device_t device, char *text, unsigned room) { return get_text(text, room, ON(device)); }
int nvmlDeviceGetName(device_t device, char *text, unsigned room) { return get_text(text, room, ON(device)); }
int nvmlDeviceSetComputeMode(device_t device, unsigned mode) { return get(NULL, 0, ON(device, NUMBER(mode))); }

int nvmlDeviceGetHandleByIndex_v2(unsigned index, device_t *device)
{
    return get(device, sizeof *device, WORDS(__func__, NUMBER(index)));
}

int nvmlDeviceGetHandleByUUID(const char *uuid, device_t *device)
{
    return uuid ? get(device, sizeof *device, WORDS(__func__, uuid)) : check(0);
}

int nvmlDeviceGetCudaComputeCapability(device_t device, unsigned *major, unsigned *minor)
{
    return get_several((unsigned *[]){major, minor}, 2, ON(device));
}

int nvmlDeviceGetMigMode(device_t device, unsigned *current, unsigned *pending)
{
    return get_several((unsigned *[]){current, pending}, 2, ON(device));
}

int nvmlDeviceGetMemoryInfo_v2(device_t device, memory_v2_t *memory)
{
    int code = check(memory != NULL);
    if (code)
        return code;
    if (memory->version != MEMORY_V2)
        return ARGUMENT_VERSION_MISMATCH;
    return get(&memory->total, 4 * sizeof(uint64_t), ON(device));
}

/* Memory limits */

#if BRANCH >= 615
typedef struct { const char *cgroup; uint64_t soft, hard; } set_limits_t;
typedef struct { const char *cgroup; uint64_t soft, hard, used; } get_limits_t;

/* The path means something only in this mount namespace, so the directory's identity goes with it. */
static int identify(const char *cgroup, struct stat *identity)
{
    int code = check(cgroup != NULL);
    if (code)
        return code;
    int directory = open(cgroup, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (directory < 0)
        return OPERATING_SYSTEM;
    code = fstat(directory, identity) == 0 ? SUCCESS : OPERATING_SYSTEM;
    close(directory);
    return code;
}

int nvmlDeviceSetMemoryLimits_v1(device_t device, set_limits_t *limits)
{
    struct stat id;
    int code = identify(limits ? limits->cgroup : NULL, &id);
    if (code)
        return code;
    return get(NULL, 0, ON(device, limits->cgroup, NUMBER(id.st_dev), NUMBER(id.st_ino),
                           NUMBER(limits->soft), NUMBER(limits->hard)));
}

int nvmlDeviceGetMemoryLimits_v1(device_t device, get_limits_t *limits)
{
    struct stat id;
    int code = identify(limits ? limits->cgroup : NULL, &id);
    if (code)
        return code;
    return get(&limits->soft, 3 * sizeof(uint64_t),
               ON(device, limits->cgroup, NUMBER(id.st_dev), NUMBER(id.st_ino)));
}
#endif

/* Processes and readings */

GETTER(nvmlDeviceGetUtilizationRates, utilization_t)

int nvmlDeviceGetComputeRunningProcesses_v3(device_t device, unsigned *count, process_t *processes)
{
    return get_list(processes, count, sizeof *processes, ON(device));
}

int nvmlDeviceGetMPSComputeRunningProcesses_v3(device_t device, unsigned *count, process_t *processes)
{
    return get_list(processes, count, sizeof *processes, ON(device));
}

int nvmlDeviceGetProcessUtilization(device_t device, sample_t *samples, unsigned *count, uint64_t since)
{
    return get_list(samples, count, sizeof *samples, ON(device, NUMBER(since)));
}

/* Health */

GETTER(nvmlDeviceGetSupportedEventTypes, uint64_t)

int nvmlDeviceGetTotalEccErrors(device_t device, unsigned type, unsigned counter, uint64_t *count)
{
    return get(count, sizeof *count, ON(device, NUMBER(type), NUMBER(counter)));
}

int nvmlDeviceGetRemappedRows(device_t device, unsigned *correctable, unsigned *uncorrectable,
                              unsigned *pending, unsigned *failed)
{
    return get_several((unsigned *[]){correctable, uncorrectable, pending, failed}, 4, ON(device));
}

int nvmlDeviceGetFieldValues(device_t device, int count, field_t *fields)
{
    int code = check(fields != NULL);
    for (int i = 0; code == SUCCESS && i < count; i++)
        code = get(&fields[i].time, sizeof(field_t) - offsetof(field_t, time), ON(device, NUMBER(fields[i].id)));
    return code;
}

/* An event set is a connection: the kernel process forgets it when its owner goes. */
int nvmlEventSetCreate(event_set_t **result)
{
    int code = check(result != NULL);
    if (code)
        return code;
    event_set_t *set = malloc(sizeof *set);
    if (!set || (set->connection = wire_connect()) < 0) {
        free(set);
        return DRIVER_NOT_LOADED;
    }
    pthread_mutex_init(&set->lock, NULL);
    *result = set;
    return SUCCESS;
}

static int ask_event_set(event_set_t *set, void *result, size_t size, const char *const words[])
{
    int code = check(set && (result || !size));
    if (code)
        return code;
    pthread_mutex_lock(&set->lock);
    code = wire_unpack(wire_call(set->connection, words), result, size, DRIVER_NOT_LOADED);
    pthread_mutex_unlock(&set->lock);
    return code;
}

int nvmlDeviceRegisterEvents(device_t device, uint64_t types, event_set_t *set)
{
    return ask_event_set(set, NULL, 0, ON(device, NUMBER(types)));
}

int nvmlEventSetWait_v2(event_set_t *set, event_t *event, unsigned milliseconds)
{
    return ask_event_set(set, event, sizeof *event, WORDS(__func__, NUMBER(milliseconds)));
}

int nvmlEventSetFree(event_set_t *set)
{
    int code = check(set != NULL);
    if (code == SUCCESS) {
        close(set->connection);
        free(set);
    }
    return code;
}
