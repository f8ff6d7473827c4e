#include "megaweave/version.h"

const char *mw_version(void)
{
    return MW_VERSION;
}

int mw_interface_version(void)
{
    return MW_INTERFACE_VERSION;
}
