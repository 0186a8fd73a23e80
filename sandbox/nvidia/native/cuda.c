/* libcuda.so.1: the memory side of the CUDA driver API. One connection lasts from cuInit to the process's
   end, and its closing is what frees the process's memory, as closing the device files does.
   Every type and prototype is from NVIDIA's cuda.h. */
#include "wire.h"

#include <cuda.h>
#include <pthread.h>
#include <stdio.h>
#include <unistd.h>

/* A context is its device's ordinal plus one, so that none is NULL. */
#define CONTEXT_OF(device) ((CUcontext)(intptr_t)((device) + 1))
#define DEVICE_OF(context) ((int)(intptr_t)(context) - 1)

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static int connection = -1;
static pid_t owner;
static __thread CUcontext current;

__attribute__((constructor)) static void load(void) { wire_locate_library(); }

static int call(void *result, size_t size, const char *const words[])
{
    if (owner != getpid()) /* CUDA does not survive a fork */
        return CUDA_ERROR_NOT_INITIALIZED;
    if (size && !result)
        return CUDA_ERROR_INVALID_VALUE;
    pthread_mutex_lock(&lock);
    int code = wire_unpack(wire_call(connection, words), result, size, CUDA_ERROR_UNKNOWN);
    pthread_mutex_unlock(&lock);
    return code;
}

#define ON(device, ...) WORDS(__func__, NUMBER(device), ##__VA_ARGS__)
#define IN_CONTEXT(...) ON(DEVICE_OF(current), ##__VA_ARGS__)

static int initialise(void)
{
    connection = wire_connect_through_mps();
    if (connection < 0)
        return CUDA_ERROR_NO_DEVICE;
    int code = wire_unpack(wire_call(connection, WORDS("cuInit")), NULL, 0, CUDA_ERROR_UNKNOWN);
    if (code == CUDA_SUCCESS)
        owner = getpid();
    else
        close(connection);
    return code;
}

CUresult cuInit(unsigned flags)
{
    if (flags)
        return CUDA_ERROR_INVALID_VALUE;
    pthread_mutex_lock(&lock);
    int code = !owner ? initialise() : owner == getpid() ? CUDA_SUCCESS : CUDA_ERROR_NOT_INITIALIZED;
    pthread_mutex_unlock(&lock);
    return code;
}

CUresult cuDriverGetVersion(int *version)
{
    if (!version)
        return CUDA_ERROR_INVALID_VALUE;
    *version = BRANCH >= 615 ? 13040 : 13000;
    return CUDA_SUCCESS;
}

CUresult cuGetErrorName(CUresult code, const char **name)
{
#define NAME(code) case code: *name = #code; return CUDA_SUCCESS;
    if (!name)
        return CUDA_ERROR_INVALID_VALUE;
    switch ((int)code) {
        NAME(CUDA_SUCCESS)
        NAME(CUDA_ERROR_INVALID_VALUE)
        NAME(CUDA_ERROR_OUT_OF_MEMORY)
        NAME(CUDA_ERROR_NOT_INITIALIZED)
        NAME(CUDA_ERROR_DEVICE_UNAVAILABLE)
        NAME(CUDA_ERROR_NO_DEVICE)
        NAME(CUDA_ERROR_INVALID_DEVICE)
        NAME(CUDA_ERROR_INVALID_CONTEXT)
        NAME(CUDA_ERROR_LAUNCH_FAILED)
        NAME(CUDA_ERROR_NOT_PERMITTED)
        NAME(CUDA_ERROR_SYSTEM_NOT_READY)
        NAME(CUDA_ERROR_MPS_CONNECTION_FAILED)
        NAME(CUDA_ERROR_MPS_RPC_FAILURE)
        NAME(CUDA_ERROR_MPS_SERVER_NOT_READY)
        NAME(CUDA_ERROR_MPS_MAX_CLIENTS_REACHED)
        NAME(CUDA_ERROR_MPS_MAX_CONNECTIONS_REACHED)
        NAME(CUDA_ERROR_MPS_CLIENT_TERMINATED)
        NAME(CUDA_ERROR_UNKNOWN)
    }
    *name = NULL;
    return CUDA_ERROR_INVALID_VALUE;
}

/* Devices */

CUresult cuDeviceGetCount(int *count) { return call(count, sizeof *count, WORDS(__func__)); }
CUresult cuDeviceGet(CUdevice *device, int ordinal) { return call(device, sizeof *device, ON(ordinal)); }
CUresult cuDeviceGetUuid_v2(CUuuid *uuid, CUdevice device) { return call(uuid, sizeof *uuid, ON(device)); }
CUresult cuDeviceTotalMem_v2(size_t *total, CUdevice device) { return call(total, sizeof *total, ON(device)); }

CUresult cuDeviceGetName(char *name, int room, CUdevice device)
{
    if (!name || room <= 0)
        return CUDA_ERROR_INVALID_VALUE;
    char whole[256];
    int code = call(whole, sizeof whole, ON(device));
    if (code == CUDA_SUCCESS)
        snprintf(name, room, "%s", whole);
    return code;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device)
{
    return call(value, sizeof *value, ON(device, NUMBER(attribute)));
}

/* Contexts: a process has one on each device, however it was asked for. */

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device)
{
    int code = context ? call(NULL, 0, ON(device)) : CUDA_ERROR_INVALID_VALUE;
    if (code == CUDA_SUCCESS)
        *context = CONTEXT_OF(device);
    return code;
}

CUresult cuDevicePrimaryCtxRelease_v2(CUdevice device) { return call(NULL, 0, ON(device)); }

CUresult cuCtxSetCurrent(CUcontext context)
{
    if (owner != getpid())
        return CUDA_ERROR_NOT_INITIALIZED;
    current = context;
    return CUDA_SUCCESS;
}

CUresult cuCtxCreate_v4(CUcontext *context, CUctxCreateParams *parameters, unsigned flags, CUdevice device)
{
    (void)parameters, (void)flags;
    CUresult code = cuDevicePrimaryCtxRetain(context, device);
    return code ? code : cuCtxSetCurrent(*context);
}

CUresult cuCtxDestroy_v2(CUcontext context)
{
    if (context == current)
        current = NULL;
    return context ? cuDevicePrimaryCtxRelease_v2(DEVICE_OF(context)) : CUDA_ERROR_INVALID_CONTEXT;
}

CUresult cuCtxSynchronize(void) { return call(NULL, 0, IN_CONTEXT()); }

/* Memory */

CUresult cuMemGetInfo_v2(size_t *free, size_t *total)
{
    size_t sizes[2];
    int code = call(sizes, sizeof sizes, IN_CONTEXT());
    if (code == CUDA_SUCCESS && free)
        *free = sizes[0];
    if (code == CUDA_SUCCESS && total)
        *total = sizes[1];
    return code;
}

CUresult cuMemAlloc_v2(CUdeviceptr *address, size_t size)
{
    return call(address, sizeof *address, IN_CONTEXT(NUMBER(size)));
}

CUresult cuMemFree_v2(CUdeviceptr address) { return call(NULL, 0, IN_CONTEXT(NUMBER(address))); }

CUresult cuMemAllocManaged(CUdeviceptr *address, size_t size, unsigned flags)
{
    (void)flags;
    return call(address, sizeof *address, IN_CONTEXT(NUMBER(size)));
}

CUresult cuMemsetD8_v2(CUdeviceptr address, unsigned char value, size_t size)
{
    (void)value;
    return call(NULL, 0, IN_CONTEXT(NUMBER(address), NUMBER(size)));
}
