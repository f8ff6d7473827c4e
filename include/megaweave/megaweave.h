/* All of Megaweave's C interface.
 *
 * Handles are opaque. Option structs begin with their own size, and a field that is zero takes its
 * default.
 *
 * Unless its header says otherwise, a call keeps no pointer that it was given, and the caller owns
 * the handle that it makes. Destroying a handle is never thread-safe: no other call may be using
 * it, then or later. */
#ifndef MEGAWEAVE_MEGAWEAVE_H
#define MEGAWEAVE_MEGAWEAVE_H

#include "megaweave/activation.h"
#include "megaweave/adapter.h"
#include "megaweave/block.h"
#include "megaweave/decoder.h"
#include "megaweave/diagnostics.h"
#include "megaweave/dtype.h"
#include "megaweave/gate.h"
#include "megaweave/graph.h"
#include "megaweave/image.h"
#include "megaweave/launch.h"
#include "megaweave/mhc.h"
#include "megaweave/moe.h"
#include "megaweave/nodes.h"
#include "megaweave/program.h"
#include "megaweave/shmem.h"
#include "megaweave/slices.h"
#include "megaweave/stages.h"
#include "megaweave/status.h"
#include "megaweave/task.h"
#include "megaweave/version.h"
#include "megaweave/weight.h"
#include "megaweave/workspace.h"

#endif
