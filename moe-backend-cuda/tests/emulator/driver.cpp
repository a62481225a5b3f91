// The part of libcuda that the backend calls, over the emulated machine. Launches run at once.
//
// Device 0 is like an H100, device 1 like an RTX 3090, and device 2 is too old. Each has few multiprocessors, so that
// small shapes already make blocks loop.
#include <cstdio>
#include <cstring>
#include <map>
#include <mutex>
#include <string>

#include "machine.h"

namespace {

enum Status { SUCCESS = 0, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NOT_FOUND = 500 };

struct Device {
    int major, minor, multiprocessors, shared_kib;
};

constexpr Device DEVICES[] = {{9, 0, 3, 228}, {8, 6, 4, 100}, {7, 5, 4, 64}};
constexpr size_t MEMORY_BYTES = size_t(8) << 30;

struct LaunchConfig {
    Index grid, block;
    u32 shared_bytes;
    struct Stream* stream;
};

struct Launch {
    const Kernel* kernel;
    LaunchConfig config;
    std::vector<u8> params;
};

using Graph = std::vector<Launch>;

struct Stream {
    Graph* capture;
};

std::mutex machine;
std::map<u8*, size_t> allocations;

Status run(const Graph& launches) {
    std::lock_guard lock(machine);
    for (auto& [kernel, config, params] : launches)
        run_grid(*kernel, config.grid, config.block.x, config.shared_bytes, params.data());
    return SUCCESS;
}

template <class T, class Value> Status give(T* out, Value value) { return *out = value, SUCCESS; }
template <class T> Status destroy(T* object) { return delete object, SUCCESS; }
Status copy(void* to, const void* from, size_t bytes) { return memcpy(to, from, bytes), SUCCESS; }

} // namespace

extern "C" {

int cuInit(u32) { return SUCCESS; }
int cuDriverGetVersion(int* version) { return give(version, 12040); }
int cuGetErrorString(int, const char** text) { return give(text, "refused by the emulator"); }
int cuDeviceGetCount(int* count) { return give(count, std::size(DEVICES)); }
int cuDeviceGet(int* device, int ordinal) { return give(device, ordinal); }
int cuDeviceGetName(char* name, int len, int device) { return snprintf(name, len, "emulated GPU %d", device), SUCCESS; }
int cuDeviceTotalMem_v2(size_t* bytes, int) { return give(bytes, MEMORY_BYTES); }
int cuMemGetInfo_v2(size_t* free, size_t* all) { return *all = MEMORY_BYTES, give(free, MEMORY_BYTES); }
int cuDevicePrimaryCtxRetain(const Device** context, int device) { return give(context, &DEVICES[device]); }
int cuDevicePrimaryCtxRelease_v2(int) { return SUCCESS; }
int cuCtxSetCurrent(const Device*) { return SUCCESS; }

int cuDeviceGetAttribute(int* value, int attribute, int ordinal) {
    const Device& device = DEVICES[ordinal];
    switch (attribute) {
    case 16: return give(value, device.multiprocessors);
    case 75: return give(value, device.major);
    case 76: return give(value, device.minor);
    case 81: return give(value, device.shared_kib * 1024);
    case 97: return give(value, (device.shared_kib - 1) * 1024);
    default: return INVALID_VALUE;
    }
}

int cuMemAlloc_v2(u8** memory, size_t bytes) {
    std::lock_guard lock(machine);
    if (bytes > MEMORY_BYTES || !(*memory = allocate_guarded(bytes))) return OUT_OF_MEMORY;
    return give(&allocations[*memory], bytes);
}

int cuMemFree_v2(u8* memory) {
    std::lock_guard lock(machine);
    return free_guarded(memory, allocations.extract(memory).mapped()), SUCCESS;
}

int cuMemsetD8Async(void* to, u8 value, size_t bytes, Stream*) { return memset(to, value, bytes), SUCCESS; }
int cuMemcpyHtoDAsync_v2(void* to, const void* from, size_t bytes, Stream*) { return copy(to, from, bytes); }
int cuMemcpyDtoHAsync_v2(void* to, const void* from, size_t bytes, Stream*) { return copy(to, from, bytes); }
int cuMemcpyDtoDAsync_v2(void* to, const void* from, size_t bytes, Stream*) { return copy(to, from, bytes); }

// A module is known by the first line of its PTX, which says what it was compiled from.
int cuModuleLoadData(std::string** module, const char* ptx) {
    return give(module, new std::string(ptx + 3, strchr(ptx, '\n')));
}
int cuModuleUnload(std::string* module) { return destroy(module); }
int cuFuncGetAttribute(int* value, int, const Kernel*) { return give(value, 0); }
int cuFuncSetAttribute(const Kernel*, int, int) { return SUCCESS; }

int cuModuleGetFunction(const Kernel** kernel, std::string* module, const char* name) {
    return (*kernel = find_kernel(module->c_str(), name)) ? SUCCESS : NOT_FOUND;
}

int cuStreamCreate(Stream** stream, u32) { return give(stream, new Stream{}); }
int cuStreamDestroy_v2(Stream* stream) { return destroy(stream); }
int cuStreamSynchronize(Stream*) { return SUCCESS; }
int cuStreamBeginCapture_v2(Stream* stream, int) { return give(&stream->capture, new Graph); }
int cuStreamEndCapture(Stream* stream, Graph** graph) {
    return *graph = stream->capture, give(&stream->capture, nullptr);
}
int cuGraphInstantiateWithFlags(Graph** executable, Graph* graph, u64) { return give(executable, new Graph(*graph)); }
int cuGraphDestroy(Graph* graph) { return destroy(graph); }
int cuGraphExecDestroy(Graph* graph) { return destroy(graph); }
int cuGraphLaunch(Graph* graph, Stream*) { return run(*graph); }

int cuLaunchKernelEx(const LaunchConfig* config, const Kernel* kernel, const u8** arguments, void**) {
    Index grid = config->grid;
    bool fits =
        config->block.x <= kernel->most_threads && config->block.x % WARP == 0 && grid.y <= 65535 && grid.z <= 65535;
    if (!fits || !grid.x || !grid.y || !grid.z) return INVALID_VALUE;
    Launch launch = {kernel, *config, {arguments[0], arguments[0] + kernel->params_bytes}};
    return config->stream->capture ? (config->stream->capture->push_back(launch), SUCCESS) : run({launch});
}
}
