#include "diagnostics/files.h"

#include <errno.h>
#include <inttypes.h>
#include <locale.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/error.h"

mw_status mw_path_format(mw_path path, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    int length = vsnprintf(path, sizeof(mw_path), format, arguments);
    va_end(arguments);
    if (length < 0 || length >= (int)sizeof(mw_path))
        return mw_fail(MW_ERROR_ARGUMENT, "a path is too long: %.200s...", path);
    return MW_OK;
}

mw_status mw_path_absolute(mw_path path, const char *given)
{
    mw_path here;
    if (*given == '/' || !getcwd(here, sizeof here))
        return mw_path_format(path, "%s", given);
    return mw_path_format(path, "%s/%s", here, given);
}

void mw_path_make_parents(const char *path)
{
    mw_path parent;
    if (!*path || mw_path_format(parent, "%s", path) != MW_OK)
        return;
    for (char *slash = strchr(parent + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        mkdir(parent, 0777);
        *slash = '/';
    }
}

mw_status mw_path_partial(mw_path partial, const char *path)
{
    const char *slash = strrchr(path, '/');
    return mw_path_format(partial, "%.*s.partial-%d-%" PRIx64, slash ? (int)(slash + 1 - path) : 0,
                          path, (int)getpid(), (uint64_t)mw_clock_read(CLOCK_REALTIME));
}

static mw_status write_as(const char *path, const char *shown,
                          void (*write)(FILE *file, const void *subject), const void *subject)
{
    FILE *file = fopen(path, "we");
    if (!file)
        return mw_fail(MW_ERROR_SYSTEM, "cannot write %s: %m", shown);
    locale_t plain = newlocale(LC_NUMERIC_MASK, "C", (locale_t)0);
    locale_t before = uselocale(plain);
    write(file, subject);
    int error = ferror(file) ? errno : 0;
    uselocale(before);
    if (plain)
        freelocale(plain);
    if (fclose(file) == 0 && !(errno = error))
        return MW_OK;
    return mw_fail(MW_ERROR_SYSTEM, "cannot write %s: %m", shown);
}

mw_status mw_file_write(const char *path, void (*write)(FILE *file, const void *subject),
                        const void *subject)
{
    return write_as(path, path, write, subject);
}

mw_status mw_file_replace(const char *path, void (*write)(FILE *file, const void *subject),
                          const void *subject)
{
    /* A rename would replace the link, the pipe or the device itself. */
    struct stat found;
    if (lstat(path, &found) == 0 && !S_ISREG(found.st_mode))
        return write_as(path, path, write, subject);
    mw_path partial;
    MW_TRY(mw_path_partial(partial, path));
    mw_path_make_parents(path);
    mw_status status = write_as(partial, path, write, subject);
    if (status == MW_OK && rename(partial, path) != 0)
        status = mw_fail(MW_ERROR_SYSTEM, "cannot write %s: %m", path);
    if (status != MW_OK)
        unlink(partial);
    return status;
}
