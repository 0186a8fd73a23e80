/* gpu-alloc: shows how much GPU memory a process sees, and takes some. It uses only the CUDA driver API,
   loaded at run time, so it builds without the CUDA toolkit and runs on real GPUs too. */
#include <ctype.h>
#include <dlfcn.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { EXIT_OUT_OF_MEMORY = 2 };
enum { CUDA_OUT_OF_MEMORY = 2, SM_COUNT = 16, MPS_ENABLED = 133, ATTACH_GLOBAL = 1, MIB = 1 << 20 };

static const char usage[] =
    "usage: gpu-alloc [--hold] [--idle] [--info] [--managed] [SIZE...]\n"
    "\n"
    "Prints each visible GPU's memory in MiB, then allocates each SIZE (3Gi, 500Mi) on each GPU.\n"
    "Exits 0, or 2 when out of memory, or 1 on any other error.\n"
    "\n"
    "  --hold     print \"holding\" and keep the memory until stopped\n"
    "  --idle     as --hold, but leave the GPU no work; SIGUSR1 makes it work for a moment\n"
    "  --info     also print each GPU's SM count and whether MPS is on\n"
    "  --managed  allocate managed memory\n";

static int (*cuInit)(unsigned);
static int (*cuGetErrorName)(int, const char **);
static int (*cuDeviceGetCount)(int *);
static int (*cuDeviceGet)(int *, int);
static int (*cuDeviceGetName)(char *, int, int);
static int (*cuDeviceGetUuid_v2)(unsigned char *, int);
static int (*cuDeviceGetAttribute)(int *, int, int);
static int (*cuDevicePrimaryCtxRetain)(void **, int);
static int (*cuCtxSetCurrent)(void *);
static int (*cuMemGetInfo_v2)(size_t *, size_t *);
static int (*cuMemAlloc_v2)(uint64_t *, size_t);
static int (*cuMemAllocManaged)(uint64_t *, size_t, unsigned);
static int (*cuMemsetD8_v2)(uint64_t, unsigned char, size_t);
static int (*cuCtxSynchronize)(void);

struct gpu {
    int device;
    void *context;
    char uuid[41];
    uint64_t last_address;
    size_t last_size;
};

static void *loaded(void *address)
{
    if (!address) {
        fprintf(stderr, "gpu-alloc: no NVIDIA driver here (%s); does this container claim a GPU?\n", dlerror());
        exit(EXIT_FAILURE);
    }
    return address;
}

static void load_cuda(void)
{
#define LOAD(function) *(void **)&function = loaded(dlsym(library, #function))
    void *library = loaded(dlopen("libcuda.so.1", RTLD_NOW));
    LOAD(cuInit);
    LOAD(cuGetErrorName);
    LOAD(cuDeviceGetCount);
    LOAD(cuDeviceGet);
    LOAD(cuDeviceGetName);
    LOAD(cuDeviceGetUuid_v2);
    LOAD(cuDeviceGetAttribute);
    LOAD(cuDevicePrimaryCtxRetain);
    LOAD(cuCtxSetCurrent);
    LOAD(cuMemGetInfo_v2);
    LOAD(cuMemAlloc_v2);
    LOAD(cuMemAllocManaged);
    LOAD(cuMemsetD8_v2);
    LOAD(cuCtxSynchronize);
}

static void check(int code, const char *action, const struct gpu *gpu)
{
    const char *name = NULL;
    if (code == 0)
        return;
    cuGetErrorName(code, &name);
    fprintf(stderr, "gpu-alloc: %scannot %s%s%s: %s (%d)\n", code == CUDA_OUT_OF_MEMORY ? "out of memory: " : "",
            action, gpu ? " on " : "", gpu ? gpu->uuid : "", name ? name : "unknown error", code);
    exit(code == CUDA_OUT_OF_MEMORY ? EXIT_OUT_OF_MEMORY : EXIT_FAILURE);
}

static size_t parse_size(const char *text)
{
    static const char *const units[] = {"", "Ki", "Mi", "Gi", "Ti"};
    char *unit;
    double amount = strtod(text, &unit);
    for (size_t i = 0; i < sizeof units / sizeof *units; i++, amount *= 1024)
        if (isdigit((unsigned char)*text) && strcmp(unit, units[i]) == 0 && amount >= 1 && amount < 0x1p63)
            return (size_t)amount;
    fprintf(stderr, "gpu-alloc: \"%s\" is neither an option nor a size such as 3Gi or 500Mi\n%s", text, usage);
    exit(EXIT_FAILURE);
}

static void open_gpu(struct gpu *gpu, int ordinal)
{
    unsigned char uuid[16];
    check(cuDeviceGet(&gpu->device, ordinal), "open a GPU", NULL);
    check(cuDeviceGetUuid_v2(uuid, gpu->device), "read a GPU's UUID", NULL);
    char name[256];
    check(cuDeviceGetName(name, sizeof name, gpu->device), "read a GPU's name", NULL);
    char *end = gpu->uuid + sprintf(gpu->uuid, "%s", strstr(name, " MIG ") ? "MIG" : "GPU");
    for (int i = 0; i < 16; i++)
        end += sprintf(end, "%s%02x", i == 0 || (i >= 4 && i <= 10 && i % 2 == 0) ? "-" : "", uuid[i]);
    check(cuDevicePrimaryCtxRetain(&gpu->context, gpu->device), "create a context", gpu);
}

static void print_memory(const struct gpu *gpu)
{
    size_t available, total;
    check(cuCtxSetCurrent(gpu->context), "use the context", gpu);
    check(cuMemGetInfo_v2(&available, &total), "read the memory size", gpu);
    printf("%s total=%zu free=%zu\n", gpu->uuid, total / MIB, available / MIB);
}

static void print_compute(const struct gpu *gpu)
{
    int sms, mps = 0;
    check(cuDeviceGetAttribute(&sms, SM_COUNT, gpu->device), "read the SM count", gpu);
    cuDeviceGetAttribute(&mps, MPS_ENABLED, gpu->device); /* older drivers lack this attribute */
    printf("%s sms=%d mps=%s\n", gpu->uuid, sms, mps ? "on" : "off");
}

static void allocate(struct gpu *gpu, const char *size_text, int managed)
{
    char action[80];
    uint64_t address;
    size_t size = parse_size(size_text);
    snprintf(action, sizeof action, "allocate %s", size_text);
    check(cuCtxSetCurrent(gpu->context), "use the context", gpu);
    check(managed ? cuMemAllocManaged(&address, size, ATTACH_GLOBAL) : cuMemAlloc_v2(&address, size), action, gpu);
    gpu->last_address = address;
    gpu->last_size = size;
}

static void work_and_wait(const struct gpu *gpus, int count)
{
    for (const struct gpu *gpu = gpus; gpu < gpus + count; gpu++) {
        check(cuCtxSetCurrent(gpu->context), "use the context", gpu);
        if (gpu->last_size)
            check(cuMemsetD8_v2(gpu->last_address, 0, gpu->last_size), "fill the memory", gpu);
        check(cuCtxSynchronize(), "wait for the work", gpu);
    }
}

static void idle_until_stopped(const struct gpu *gpus, int count, const sigset_t *wake)
{
    int received;
    work_and_wait(gpus, count);
    puts("holding");
    while (sigwait(wake, &received) == 0) {
        work_and_wait(gpus, count);
        puts("worked");
    }
}

/* A container's first process gets no signal that it does not handle. */
static void stop(int signal_number) { _exit(128 + signal_number); }

int main(int argc, char **argv)
{
    int hold = 0, idle = 0, info = 0, managed = 0, size_count = 0, gpu_count;
    const char *sizes[argc];
    signal(SIGTERM, stop);
    signal(SIGINT, stop);
    setvbuf(stdout, NULL, _IOLBF, 0);
    for (int i = 1; i < argc; i++) {
        if (strcmp(argv[i], "--help") == 0 || strcmp(argv[i], "-h") == 0)
            return fputs(usage, stdout) < 0;
        if (strcmp(argv[i], "--hold") == 0)
            hold = 1;
        else if (strcmp(argv[i], "--idle") == 0)
            idle = 1;
        else if (strcmp(argv[i], "--info") == 0)
            info = 1;
        else if (strcmp(argv[i], "--managed") == 0)
            managed = 1;
        else if (parse_size(argv[i]))
            sizes[size_count++] = argv[i];
    }

    sigset_t wake;
    sigemptyset(&wake);
    sigaddset(&wake, SIGUSR1);
    if (idle) /* before CUDA starts threads, which would take the signal */
        sigprocmask(SIG_BLOCK, &wake, NULL);

    load_cuda();
    check(cuInit(0), "start CUDA", NULL);
    check(cuDeviceGetCount(&gpu_count), "count the GPUs", NULL);
    struct gpu gpus[gpu_count + 1];
    for (int i = 0; i < gpu_count; i++) {
        gpus[i].last_size = 0;
        open_gpu(&gpus[i], i);
        print_memory(&gpus[i]);
        if (info)
            print_compute(&gpus[i]);
    }
    for (int size = 0; size < size_count; size++)
        for (int i = 0; i < gpu_count; i++)
            allocate(&gpus[i], sizes[size], managed);

    if (idle)
        idle_until_stopped(gpus, gpu_count, &wake);
    if (hold)
        puts("holding");
    while (hold)
        pause();
    return EXIT_SUCCESS;
}
