/* What this build is, and what it chose on this machine. All of it is thread-safe, and the library
 * owns the strings for good. */
#ifndef MEGAWEAVE_VERSION_H
#define MEGAWEAVE_VERSION_H

#include "megaweave/status.h"

#define MW_VERSION "0.2.0"

/* Rises with each release that adds to the C interface. */
#define MW_INTERFACE_VERSION 2

#ifdef __cplusplus
extern "C" {
#endif

/* MW_VERSION and MW_INTERFACE_VERSION of the library that is loaded. */
MW_API const char *mw_version(void);
MW_API int mw_interface_version(void);

/* The constant name of the instruction set in use. Fails if MEGAWEAVE_ISA names an unknown one, or
 * one that the CPU lacks. */
MW_API mw_status mw_instruction_set(const char **name);

#ifdef __cplusplus
}
#endif
#endif
