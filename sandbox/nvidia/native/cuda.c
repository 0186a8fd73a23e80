/* libcuda.so.1: the memory side of the CUDA driver API. One connection lasts from cuInit to the process's
   end, and its closing is what frees the process's memory, as closing the device files does. */
#include "wire.h"

#include <pthread.h>
#include <unistd.h>

enum { SUCCESS = 0, INVALID_VALUE = 1, NOT_INITIALIZED = 3, NO_DEVICE = 100, INVALID_CONTEXT = 201, UNKNOWN = 999 };

/* A context is its device's ordinal plus one, so that none is NULL. */
typedef struct opaque_context *context_t;
#define CONTEXT_OF(device) ((context_t)(intptr_t)((device) + 1))
#define DEVICE_OF(context) ((int)(intptr_t)(context) - 1)

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static int connection = -1;
static pid_t owner;
static __thread context_t current;

__attribute__((constructor)) static void load(void) { wire_locate_library(); }

static int call(void *result, size_t size, const char *const words[])
{
    if (owner != getpid()) /* CUDA does not survive a fork */
        return NOT_INITIALIZED;
    if (size && !result)
        return INVALID_VALUE;
    pthread_mutex_lock(&lock);
    int code = wire_unpack(wire_call(connection, words), result, size, UNKNOWN);
    pthread_mutex_unlock(&lock);
    return code;
}

#define ON(device, ...) WORDS(__func__, NUMBER(device), ##__VA_ARGS__)
#define IN_CONTEXT(...) ON(DEVICE_OF(current), ##__VA_ARGS__)

static int initialise(void)
{
    connection = wire_connect_through_mps();
    if (connection < 0)
        return NO_DEVICE;
    int code = wire_unpack(wire_call(connection, WORDS("cuInit")), NULL, 0, UNKNOWN);
    if (code == SUCCESS)
        owner = getpid();
    else
        close(connection);
    return code;
}

int cuInit(unsigned flags)
{
    if (flags)
        return INVALID_VALUE;
    pthread_mutex_lock(&lock);
    int code = !owner ? initialise() : owner == getpid() ? SUCCESS : NOT_INITIALIZED;
    pthread_mutex_unlock(&lock);
    return code;
}

int cuDriverGetVersion(int *version)
{
    if (!version)
        return INVALID_VALUE;
    *version = BRANCH >= 615 ? 13040 : 13000;
    return SUCCESS;
}

int cuGetErrorName(int code, const char **name)
{
#define NAME(number, suffix) case number: *name = "CUDA_" #suffix; return SUCCESS;
    if (!name)
        return INVALID_VALUE;
    switch (code) {
        NAME(0, SUCCESS)
        NAME(1, ERROR_INVALID_VALUE)
        NAME(2, ERROR_OUT_OF_MEMORY)
        NAME(3, ERROR_NOT_INITIALIZED)
        NAME(46, ERROR_DEVICE_UNAVAILABLE)
        NAME(100, ERROR_NO_DEVICE)
        NAME(101, ERROR_INVALID_DEVICE)
        NAME(201, ERROR_INVALID_CONTEXT)
        NAME(719, ERROR_LAUNCH_FAILED)
        NAME(800, ERROR_NOT_PERMITTED)
        NAME(805, ERROR_MPS_CONNECTION_FAILED)
        NAME(806, ERROR_MPS_RPC_FAILURE)
        NAME(807, ERROR_MPS_SERVER_NOT_READY)
        NAME(808, ERROR_MPS_MAX_CLIENTS_REACHED)
        NAME(809, ERROR_MPS_MAX_CONNECTIONS_REACHED)
        NAME(810, ERROR_MPS_CLIENT_TERMINATED)
        NAME(999, ERROR_UNKNOWN)
    }
    *name = NULL;
    return INVALID_VALUE;
}

/* Devices */

int cuDeviceGetCount(int *count) { return call(count, sizeof *count, WORDS(__func__)); }
int cuDeviceGet(int *device, int ordinal) { return call(device, sizeof *device, ON(ordinal)); }
int cuDeviceGetUuid_v2(char uuid[16], int device) { return call(uuid, 16, ON(device)); }
int cuDeviceTotalMem_v2(size_t *total, int device) { return call(total, sizeof *total, ON(device)); }

int cuDeviceGetName(char *name, int room, int device)
{
    if (!name || room <= 0)
        return INVALID_VALUE;
    name[room - 1] = '\0';
    return call(name, room - 1, ON(device));
}

int cuDeviceGetAttribute(int *value, int attribute, int device)
{
    return call(value, sizeof *value, ON(device, NUMBER(attribute)));
}

/* Contexts: a process has one on each device, however it was asked for. */

int cuDevicePrimaryCtxRetain(context_t *context, int device)
{
    int code = context ? call(NULL, 0, ON(device)) : INVALID_VALUE;
    if (code == SUCCESS)
        *context = CONTEXT_OF(device);
    return code;
}

int cuDevicePrimaryCtxRelease_v2(int device) { return call(NULL, 0, ON(device)); }

int cuCtxSetCurrent(context_t context)
{
    if (owner != getpid())
        return NOT_INITIALIZED;
    current = context;
    return SUCCESS;
}

int cuCtxCreate_v4(context_t *context, void *parameters, unsigned flags, int device)
{
    (void)parameters, (void)flags;
    int code = cuDevicePrimaryCtxRetain(context, device);
    return code ? code : cuCtxSetCurrent(*context);
}

int cuCtxDestroy_v2(context_t context)
{
    if (context == current)
        current = NULL;
    return context ? cuDevicePrimaryCtxRelease_v2(DEVICE_OF(context)) : INVALID_CONTEXT;
}

int cuCtxSynchronize(void) { return call(NULL, 0, IN_CONTEXT()); }

/* Memory */

int cuMemGetInfo_v2(size_t *free, size_t *total)
{
    size_t sizes[2];
    int code = call(sizes, sizeof sizes, IN_CONTEXT());
    if (code == SUCCESS && free)
        *free = sizes[0];
    if (code == SUCCESS && total)
        *total = sizes[1];
    return code;
}

int cuMemAlloc_v2(uint64_t *address, size_t size) { return call(address, sizeof *address, IN_CONTEXT(NUMBER(size))); }
int cuMemFree_v2(uint64_t address) { return call(NULL, 0, IN_CONTEXT(NUMBER(address))); }

int cuMemAllocManaged(uint64_t *address, size_t size, unsigned flags)
{
    (void)flags;
    return call(address, sizeof *address, IN_CONTEXT(NUMBER(size)));
}
