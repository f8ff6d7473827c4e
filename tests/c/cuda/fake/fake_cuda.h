/* The part of CUDA's runtime that Megaweave and its tests call, over the host form. It has two
 * devices, and reads these variables whenever they matter:
 *
 *   FAKE_CUDA_PROCESSORS=n     A device's count of SMs. The default is 4.
 *   FAKE_CUDA_MAJOR=n          Its compute capability is n.6. The default is 8.
 *   FAKE_CUDA_ANY_POINTER=1    Whatever it has not allocated is memory of the current device.
 *   FAKE_CUDA_ATOMICS=0        The link between the devices lacks native atomics.
 *   FAKE_CUDA_ONE_FREE_SM=1    Blocks run one after another, from the last to the first.
 *   FAKE_CUDA_SEED=n           Another order of warps and lanes.
 *   CUDA_LAUNCH_BLOCKING=1     A launch returns when the kernel has ended.
 *
 * Device memory holds garbage at first. Where the CPU has protection keys, host code that touches
 * it gets a segmentation fault. A forked child has none of the runtime's memory. */
#ifndef TESTS_CUDA_FAKE_CUDA_H
#define TESTS_CUDA_FAKE_CUDA_H

#include <cuda_runtime_api.h>
#include <stdbool.h>

#ifdef __cplusplus
extern "C" {
#endif

/* After `skipped` more calls of `function`, or of any if that is null, one returns `error` and does
 * nothing. If it `lasts`, so do all later calls of any function. cudaSuccess takes it back.
 * Without `function` or `lasts`, the calls that only release or restore something are spared. */
void fake_cuda_fail(const char *function, int skipped, cudaError_t error, bool lasts);

/* The function of that call once it has come, and else null. */
const char *fake_cuda_failed(void);

/* The allocations, mappings, streams and events that have not been released. */
int fake_cuda_live_objects(void);

/* A bit for each device on which the process has made a context. */
unsigned fake_cuda_contexts(void);

#ifdef __cplusplus
}
#endif

#endif
