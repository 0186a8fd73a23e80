/* libnvidia-ml.so.1: NVML's ABI over the kernel process, which answers under each function's own name.
   Calls that overlap have a connection each, so one that hangs holds up no other thread.
   Every type and prototype is from NVIDIA's nvml.h. */
#include "wire.h"

#define NVML_NO_UNVERSIONED_FUNC_DEFS
#include <nvml.h>

#include <dlfcn.h>
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

/* An event set is a connection: the kernel process forgets it when its owner goes. */
struct nvmlEventSet_st { int connection; pthread_mutex_t lock; };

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
        reply.code = NVML_ERROR_DRIVER_NOT_LOADED;
    else
        line = atomic_exchange(&spare_line, line);
    hang_up(line);
    return reply;
}

static int check(int arguments_are_valid)
{
    if (initialisations <= 0)
        return NVML_ERROR_UNINITIALIZED;
    return arguments_are_valid ? NVML_SUCCESS : NVML_ERROR_INVALID_ARGUMENT;
}

static struct reply ask(int arguments_are_valid, const char *const words[])
{
    int code = check(arguments_are_valid);
    return code ? (struct reply){.code = code} : ask_once(words);
}

static int get(void *result, size_t size, const char *const words[])
{
    return wire_unpack(ask(result || !size, words), result, size, NVML_ERROR_DRIVER_NOT_LOADED);
}

static int get_text(char *text, unsigned room, const char *const words[])
{
    struct reply reply = ask(text != NULL, words);
    if (reply.code == NVML_SUCCESS && ++reply.length > room) /* the received data ends in a NUL */
        reply.code = NVML_ERROR_INSUFFICIENT_SIZE;
    return wire_unpack(reply, text, reply.length, NVML_ERROR_DRIVER_NOT_LOADED);
}

static int get_list(void *items, unsigned *count, size_t item_size, const char *const words[])
{
    struct reply reply = ask(count != NULL, words);
    if (reply.code == NVML_SUCCESS) {
        unsigned room = items ? *count : 0;
        *count = reply.length / item_size;
        if (*count > room)
            reply.code = NVML_ERROR_INSUFFICIENT_SIZE;
    }
    return wire_unpack(reply, items, count ? *count * item_size : 0, NVML_ERROR_DRIVER_NOT_LOADED);
}

/* For the functions that return several 32-bit numbers, each through a pointer of its own. */
static int get_several(unsigned *const results[], int count, const char *const words[])
{
    unsigned values[4];
    for (int i = 0; i < count; i++)
        if (!results[i])
            return check(0);
    int code = get(values, count * sizeof *values, words);
    for (int i = 0; code == NVML_SUCCESS && i < count; i++)
        *results[i] = values[i];
    return code;
}

#define ON(device, ...) WORDS(__func__, NUMBER(device), ##__VA_ARGS__)
#define SYSTEM_GETTER(name, type) \
    nvmlReturn_t name(type *result) { return get(result, sizeof *result, WORDS(__func__)); }
#define GETTER(name, type) \
    nvmlReturn_t name(nvmlDevice_t device, type *result) { return get(result, sizeof *result, ON(device)); }
#define TEXT_GETTER(name) \
    nvmlReturn_t name(nvmlDevice_t device, char *text, unsigned room) { return get_text(text, room, ON(device)); }
/* The address and size of a structure's members from `first` on: those before it are the caller's. */
#define FROM(structure, first) \
    &(structure)->first, sizeof *(structure) - offsetof(__typeof__(*(structure)), first)

nvmlReturn_t nvmlInitWithFlags(unsigned flags)
{
    (void)flags;
    int code = wire_unpack(ask_once(WORDS(__func__)), NULL, 0, NVML_ERROR_DRIVER_NOT_LOADED);
    if (code == NVML_SUCCESS)
        initialisations++;
    return code;
}

nvmlReturn_t nvmlInit_v2(void) { return nvmlInitWithFlags(0); }
/* Go's bindings look for this name before they choose the one above. */
nvmlReturn_t nvmlInit(void) { return nvmlInitWithFlags(0); }

nvmlReturn_t nvmlShutdown(void)
{
    int code = check(1);
    if (code == NVML_SUCCESS && initialisations == 1)
        wire_unpack(ask_once(WORDS(__func__)), NULL, 0, NVML_SUCCESS);
    if (code == NVML_SUCCESS && --initialisations == 0)
        drop_spare();
    return code;
}

const char *nvmlErrorString(nvmlReturn_t code)
{
    static const char *const texts[] = {
        [NVML_SUCCESS] = "Success",
        [NVML_ERROR_UNINITIALIZED] = "Uninitialized",
        [NVML_ERROR_INVALID_ARGUMENT] = "Invalid Argument",
        [NVML_ERROR_NOT_SUPPORTED] = "Not Supported",
        [NVML_ERROR_NO_PERMISSION] = "Insufficient Permissions",
        [NVML_ERROR_NOT_FOUND] = "Not Found",
        [NVML_ERROR_INSUFFICIENT_SIZE] = "Insufficient Size",
        [NVML_ERROR_DRIVER_NOT_LOADED] = "Driver Not Loaded",
        [NVML_ERROR_TIMEOUT] = "Timeout",
        [NVML_ERROR_FUNCTION_NOT_FOUND] = "Function Not Found",
        [NVML_ERROR_GPU_IS_LOST] = "GPU is lost",
        [NVML_ERROR_RESET_REQUIRED] = "GPU requires reset",
        [NVML_ERROR_OPERATING_SYSTEM] = "The operating system has blocked the request.",
        [NVML_ERROR_IN_USE] = "In use by another client",
        [NVML_ERROR_INSUFFICIENT_RESOURCES] = "Insufficient Resources",
        [NVML_ERROR_ARGUMENT_VERSION_MISMATCH] = "Argument Version Mismatch",
        [NVML_ERROR_GPU_NOT_FOUND] = "GPU not found",
    };
    return (unsigned)code < sizeof texts / sizeof *texts && texts[code] ? texts[code] : "Unknown Error";
}

/* Discovery */

SYSTEM_GETTER(nvmlSystemGetCudaDriverVersion, int)
SYSTEM_GETTER(nvmlDeviceGetCount_v2, unsigned)
GETTER(nvmlDeviceGetIndex, unsigned)
GETTER(nvmlDeviceGetMinorNumber, unsigned)
GETTER(nvmlDeviceGetNumaNodeId, unsigned)
GETTER(nvmlDeviceGetBrand, nvmlBrandType_t)
GETTER(nvmlDeviceGetArchitecture, nvmlDeviceArchitecture_t)
GETTER(nvmlDeviceGetPciInfo_v3, nvmlPciInfo_t)
GETTER(nvmlDeviceGetMemoryInfo, nvmlMemory_t)
GETTER(nvmlDeviceGetComputeMode, nvmlComputeMode_t)
TEXT_GETTER(nvmlDeviceGetUUID)
TEXT_GETTER(nvmlDeviceGetName)

/* As the header says, this one asks libcuda.so.1, and the loader must be able to find that by name. */
nvmlReturn_t nvmlSystemGetCudaDriverVersion_v2(int *version)
{
    void *cuda = dlopen("libcuda.so.1", RTLD_LAZY);
    if (!cuda)
        return NVML_ERROR_LIBRARY_NOT_FOUND;
    dlclose(cuda);
    return get(version, sizeof *version, WORDS(__func__));
}

nvmlReturn_t nvmlSystemGetDriverVersion(char *text, unsigned room) { return get_text(text, room, WORDS(__func__)); }

nvmlReturn_t nvmlDeviceSetComputeMode(nvmlDevice_t device, nvmlComputeMode_t mode)
{
    return get(NULL, 0, ON(device, NUMBER(mode)));
}

nvmlReturn_t nvmlDeviceGetHandleByIndex_v2(unsigned index, nvmlDevice_t *device)
{
    return get(device, sizeof *device, WORDS(__func__, NUMBER(index)));
}

nvmlReturn_t nvmlDeviceGetHandleByUUID(const char *uuid, nvmlDevice_t *device)
{
    return uuid ? get(device, sizeof *device, WORDS(__func__, uuid)) : check(0);
}

nvmlReturn_t nvmlDeviceGetCudaComputeCapability(nvmlDevice_t device, int *major, int *minor)
{
    return get_several((unsigned *[]){(unsigned *)major, (unsigned *)minor}, 2, ON(device));
}

nvmlReturn_t nvmlDeviceGetMemoryInfo_v2(nvmlDevice_t device, nvmlMemory_v2_t *memory)
{
    int code = check(memory != NULL);
    if (code)
        return code;
    if (memory->version != nvmlMemory_v2)
        return NVML_ERROR_ARGUMENT_VERSION_MISMATCH;
    return get(FROM(memory, total), ON(device));
}

nvmlReturn_t nvmlDeviceGetGpuFabricInfoV(nvmlDevice_t device, nvmlGpuFabricInfoV_t *info)
{
    int code = check(info != NULL);
    if (code)
        return code;
    if (info->version != nvmlGpuFabricInfo_v2)
        return NVML_ERROR_ARGUMENT_VERSION_MISMATCH;
    return get(FROM((nvmlGpuFabricInfo_v2_t *)info, clusterUuid), ON(device));
}

/* MIG */

#define FINDER(name, parent_type, type) \
    nvmlReturn_t name(parent_type parent, unsigned number, type *result) \
    { return get(result, sizeof *result, ON(parent, NUMBER(number))); }
#define PROFILE_FINDER(name) \
    nvmlReturn_t name(nvmlDevice_t device, unsigned profile, nvmlGpuInstanceProfileInfo_v2_t *info) \
    { \
        int code = check(info && info->version == nvmlGpuInstanceProfileInfo_v2); \
        return code ? code : get(FROM(info, id), ON(device, NUMBER(profile))); \
    }

GETTER(nvmlDeviceIsMigDeviceHandle, unsigned)
GETTER(nvmlDeviceGetMaxMigDeviceCount, unsigned)
GETTER(nvmlDeviceGetDeviceHandleFromMigDeviceHandle, nvmlDevice_t)
GETTER(nvmlDeviceGetGpuInstanceId, unsigned)
GETTER(nvmlDeviceGetComputeInstanceId, unsigned)
GETTER(nvmlDeviceGetAttributes_v2, nvmlDeviceAttributes_t)
FINDER(nvmlDeviceGetMigDeviceHandleByIndex, nvmlDevice_t, nvmlDevice_t)
FINDER(nvmlDeviceGetGpuInstanceById, nvmlDevice_t, nvmlGpuInstance_t)
FINDER(nvmlDeviceGetGpuInstanceProfileInfo, nvmlDevice_t, nvmlGpuInstanceProfileInfo_t)
FINDER(nvmlGpuInstanceGetComputeInstanceById, nvmlGpuInstance_t, nvmlComputeInstance_t)
PROFILE_FINDER(nvmlDeviceGetGpuInstanceProfileInfoV)
PROFILE_FINDER(nvmlDeviceGetGpuInstanceProfileInfoByIdV)

nvmlReturn_t nvmlDeviceGetMigMode(nvmlDevice_t device, unsigned *current, unsigned *pending)
{
    return get_several((unsigned *[]){current, pending}, 2, ON(device));
}

nvmlReturn_t nvmlGpuInstanceGetInfo(nvmlGpuInstance_t instance, nvmlGpuInstanceInfo_t *info)
{
    return get(info, sizeof *info, ON(instance));
}

nvmlReturn_t nvmlComputeInstanceGetInfo_v2(nvmlComputeInstance_t instance, nvmlComputeInstanceInfo_t *info)
{
    return get(info, sizeof *info, ON(instance));
}

nvmlReturn_t nvmlGpuInstanceGetComputeInstanceProfileInfo(nvmlGpuInstance_t instance, unsigned profile,
                                                          unsigned engines, nvmlComputeInstanceProfileInfo_t *info)
{
    return get(info, sizeof *info, ON(instance, NUMBER(profile), NUMBER(engines)));
}

nvmlReturn_t nvmlGpuInstanceGetComputeInstanceProfileInfoV(nvmlGpuInstance_t instance, unsigned profile,
                                                           unsigned engines, nvmlComputeInstanceProfileInfo_v2_t *info)
{
    int code = check(info && info->version == nvmlComputeInstanceProfileInfo_v2);
    return code ? code : get(FROM(info, id), ON(instance, NUMBER(profile), NUMBER(engines)));
}

/* Memory limits */

#if BRANCH >= 615
/* The path means something only in this mount namespace, so the directory's identity goes with it. */
static int identify(const char *cgroup, struct stat *identity)
{
    int code = check(cgroup != NULL);
    if (code)
        return code;
    int directory = open(cgroup, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (directory < 0)
        return NVML_ERROR_OPERATING_SYSTEM;
    code = fstat(directory, identity) == 0 ? NVML_SUCCESS : NVML_ERROR_OPERATING_SYSTEM;
    close(directory);
    return code;
}

nvmlReturn_t nvmlDeviceSetMemoryLimits_v1(nvmlDevice_t device, nvmlSetMemoryLimits_v1_t *limits)
{
    struct stat id;
    int code = identify(limits ? limits->nameSpace : NULL, &id);
    if (code)
        return code;
    return get(NULL, 0, ON(device, limits->nameSpace, NUMBER(id.st_dev), NUMBER(id.st_ino),
                           NUMBER(limits->softLimit), NUMBER(limits->hardLimit)));
}

nvmlReturn_t nvmlDeviceGetMemoryLimits_v1(nvmlDevice_t device, nvmlGetMemoryLimits_v1_t *limits)
{
    struct stat id;
    int code = identify(limits ? limits->nameSpace : NULL, &id);
    if (code)
        return code;
    return get(FROM(limits, softLimit), ON(device, limits->nameSpace, NUMBER(id.st_dev), NUMBER(id.st_ino)));
}
#endif

/* Processes and readings */

GETTER(nvmlDeviceGetUtilizationRates, nvmlUtilization_t)

nvmlReturn_t nvmlDeviceGetComputeRunningProcesses_v3(nvmlDevice_t device, unsigned *count, nvmlProcessInfo_t *list)
{
    return get_list(list, count, sizeof *list, ON(device));
}

nvmlReturn_t nvmlDeviceGetMPSComputeRunningProcesses_v3(nvmlDevice_t device, unsigned *count, nvmlProcessInfo_t *list)
{
    return get_list(list, count, sizeof *list, ON(device));
}

nvmlReturn_t nvmlDeviceGetProcessUtilization(nvmlDevice_t device, nvmlProcessUtilizationSample_t *samples,
                                             unsigned *count, unsigned long long since)
{
    return get_list(samples, count, sizeof *samples, ON(device, NUMBER(since)));
}

nvmlReturn_t nvmlDeviceGetSamples(nvmlDevice_t device, nvmlSamplingType_t type, unsigned long long since,
                                  nvmlValueType_t *value_type, unsigned *count, nvmlSample_t *samples)
{
    if (!value_type)
        return check(0);
    *value_type = NVML_VALUE_TYPE_UNSIGNED_INT;
    int code = get_list(samples, count, sizeof *samples, ON(device, NUMBER(since), NUMBER(type)));
    /* Unlike the other lists, it succeeds when it is asked only for the count. */
    return !samples && code == NVML_ERROR_INSUFFICIENT_SIZE ? NVML_SUCCESS : code;
}

/* Health */

GETTER(nvmlDeviceGetSupportedEventTypes, unsigned long long)

nvmlReturn_t nvmlDeviceGetTotalEccErrors(nvmlDevice_t device, nvmlMemoryErrorType_t type,
                                         nvmlEccCounterType_t counter, unsigned long long *count)
{
    return get(count, sizeof *count, ON(device, NUMBER(type), NUMBER(counter)));
}

nvmlReturn_t nvmlDeviceGetRemappedRows(nvmlDevice_t device, unsigned *correctable, unsigned *uncorrectable,
                                       unsigned *pending, unsigned *failed)
{
    return get_several((unsigned *[]){correctable, uncorrectable, pending, failed}, 4, ON(device));
}

nvmlReturn_t nvmlDeviceGetFieldValues(nvmlDevice_t device, int count, nvmlFieldValue_t *fields)
{
    int code = check(fields != NULL);
    for (int i = 0; code == NVML_SUCCESS && i < count; i++)
        code = get(FROM(&fields[i], timestamp), ON(device, NUMBER(fields[i].fieldId)));
    return code;
}

static int ask_event_set(nvmlEventSet_t set, void *result, size_t size, const char *const words[])
{
    int code = check(set && (result || !size));
    if (code)
        return code;
    pthread_mutex_lock(&set->lock);
    code = wire_unpack(wire_call(set->connection, words), result, size, NVML_ERROR_DRIVER_NOT_LOADED);
    pthread_mutex_unlock(&set->lock);
    return code;
}

nvmlReturn_t nvmlEventSetCreate(nvmlEventSet_t *result)
{
    int code = result ? get(NULL, 0, WORDS(__func__)) : check(0);
    if (code)
        return code;
    nvmlEventSet_t set = malloc(sizeof *set);
    if (!set || (set->connection = wire_connect()) < 0) {
        free(set);
        return NVML_ERROR_DRIVER_NOT_LOADED;
    }
    pthread_mutex_init(&set->lock, NULL);
    *result = set;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceRegisterEvents(nvmlDevice_t device, unsigned long long types, nvmlEventSet_t set)
{
    return ask_event_set(set, NULL, 0, ON(device, NUMBER(types)));
}

nvmlReturn_t nvmlEventSetWait_v2(nvmlEventSet_t set, nvmlEventData_t *event, unsigned milliseconds)
{
    return ask_event_set(set, event, sizeof *event, WORDS(__func__, NUMBER(milliseconds)));
}

nvmlReturn_t nvmlEventSetFree(nvmlEventSet_t set)
{
    int code = check(set != NULL);
    if (code == NVML_SUCCESS) {
        close(set->connection);
        free(set);
    }
    return code;
}
