/* docs/diagnostics.md describes the files. No name that a user chose is part of a path. */
#include "diagnostics/archive.h"
#include "diagnostics/text.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define TENSORS_FILE "launch%" PRId64 ".safetensors"

enum {
    DUMP_VERSION = 2
};

static const mw_piece *piece_at(const mw_dumped_launch *launch, int64_t index)
{
    return (const mw_piece *)launch->pieces.data + index;
}

static const mw_dumped_launch *launch_at(const mw_archive *archive, int64_t index)
{
    return (const mw_dumped_launch *)archive->launches.data + index;
}

static const char *stage_name(const mw_dumped_launch *launch, const mw_piece *piece)
{
    const mw_prepared *prepared = launch->prepared;
    return piece->stage < 0 ? NULL
                            : mw_prepared_text(prepared, prepared->image.stages[piece->stage].name);
}

/* The number keeps keys apart, whatever the names are. */
static void write_key(FILE *file, const mw_dumped_launch *launch, int64_t index)
{
    const mw_piece *piece = piece_at(launch, index);
    char text[MW_OWNER_BYTES];
    const char *owner = mw_prepared_owner(launch->prepared, piece->run, text);
    char key[MW_OWNER_BYTES + 256];
    snprintf(key, sizeof key, "%" PRId64 "/%.100s/%.100s%s%s", index,
             piece->stage < 0 ? "input" : stage_name(launch, piece), piece->name, owner ? "/" : "",
             owner ? owner : "");
    mw_json_text(file, key);
}

static void write_header(FILE *file, const mw_dumped_launch *launch)
{
    static const char *const dtypes[] = {"F32", "BF16", "F16", "I32", "I64", "U8"};
    fprintf(file, "{\"__metadata__\":{\"megaweave\":\"%d\"}", DUMP_VERSION);
    for (int64_t i = 0, offset = 0; i < launch->pieces.count; i++) {
        const mw_piece *piece = piece_at(launch, i);
        if (!piece->is_stored)
            continue;
        fputc(',', file);
        write_key(file, launch, i);
        fprintf(file,
                ":{\"dtype\":\"%s\",\"shape\":[%" PRId64 ",%" PRId64 "],\"data_offsets\":[%" PRId64
                ",%" PRId64 "]}",
                dtypes[piece->dtype], piece->region.rows, piece->region.columns, offset,
                offset + mw_piece_bytes(piece));
        offset += mw_piece_bytes(piece);
    }
    fputc('}', file);
}

static void write_tensors(FILE *file, const void *subject)
{
    const mw_dumped_launch *launch = subject;
    int64_t header_bytes = 0;
    fwrite(&header_bytes, 8, 1, file);
    write_header(file, launch);
    fprintf(file, "%*s", (int)(-ftello(file) & 7), "");
    header_bytes = ftello(file) - 8;
    for (int64_t i = 0; i < launch->pieces.count && !ferror(file); i++)
        if (piece_at(launch, i)->is_stored)
            fwrite(piece_at(launch, i)->data, 1, (size_t)mw_piece_bytes(piece_at(launch, i)), file);
    if (!ferror(file) && fseeko(file, 0, SEEK_SET) == 0)
        fwrite(&header_bytes, 8, 1, file);
}

static void write_sighting(FILE *file, const char *key, mw_sighting sighting)
{
    fprintf(file, ",\"%s\":%" PRId64, key, sighting.count);
    if (sighting.count)
        fprintf(file, ",\"first_%s\":[%" PRId64 ",%" PRId64 "]", key, sighting.row,
                sighting.column);
}

static void write_entry(FILE *file, const mw_dumped_launch *launch, int64_t index)
{
    const mw_piece *piece = piece_at(launch, index);
    const mw_statistics *found = &piece->statistics;
    char text[MW_OWNER_BYTES];
    fprintf(file, "%s\n{\"io\":\"%s\",\"stage_index\":%d", index ? "," : "",
            piece->is_output ? "output" : "input", piece->stage);
    mw_json_field(file, "stage", stage_name(launch, piece));
    mw_json_field(file, "name", piece->name);
    mw_json_field(file, "owner", mw_prepared_owner(launch->prepared, piece->run, text));
    if (piece->tile >= 0)
        fprintf(file, ",\"task\":%d,\"tile\":%" PRId64, piece->run, piece->tile);
    fprintf(file,
            ",\"auxiliary\":%s,\"dtype\":\"%s\",\"origin\":[%" PRId64 ",%" PRId64
            "],\"shape\":[%" PRId64 ",%" PRId64 "],\"finite\":%" PRId64,
            piece->is_auxiliary ? "true" : "false", mw_dtype_name(piece->dtype), piece->region.row,
            piece->region.column, piece->region.rows, piece->region.columns, found->finite);
    if (found->finite)
        fprintf(file, ",\"min\":%.17g,\"max\":%.17g,\"mean\":%.17g", found->least, found->most,
                found->sum / (double)found->finite);
    write_sighting(file, "nan", found->nans);
    write_sighting(file, "inf", found->infinities);
    fprintf(file, ",\"checksum\":\"%" PRIx64 "\"", found->checksum);
    if (piece->is_stored) {
        fputs(",\"key\":", file);
        write_key(file, launch, index);
    }
    fputc('}', file);
}

static void write_manifest(FILE *file, const void *subject)
{
    const mw_archive *archive = subject;
    const char *device = MW_CPU_NAME;
    for (int64_t l = 0; l < archive->launches.count; l++)
        device = mw_prepared_device(launch_at(archive, l)->prepared, device);
    fprintf(file,
            "{\"format\":\"megaweave dump\",\"version\":%d,\"level\":\"%s\",\"rank\":%d,"
            "\"device\":\"%s\",\"session\":\"%" PRId64 "\",\"launches\":[",
            DUMP_VERSION, archive->level, archive->rank, device, archive->session);
    for (int64_t l = 0; l < archive->launches.count; l++) {
        const mw_dumped_launch *launch = launch_at(archive, l);
        const mw_prepared *prepared = launch->prepared;
        fprintf(file,
                "%s\n{\"step\":%" PRId64
                ",\"direction\":\"%s\",\"outcome\":\"%s\",\"rank\":%d,\"ranks\":%d",
                l ? "," : "", launch->step, prepared->direction, launch->outcome, prepared->rank,
                prepared->image.image->ranks);
        mw_json_field(file, "kernel", prepared->kernel);
        mw_json_field(file, "label", prepared->label);
        mw_json_field(file, "device", prepared->device);
        if (launch->file_bytes)
            fprintf(file, ",\"file\":\"" TENSORS_FILE "\",\"file_bytes\":%" PRId64, l,
                    launch->file_bytes);
        fputs(",\"tensors\":[", file);
        for (int64_t i = 0; i < launch->pieces.count; i++)
            write_entry(file, launch, i);
        fputs("]}", file);
    }
    fputs("]}\n", file);
}

static void write_row(FILE *file, const mw_dumped_launch *launch, const mw_piece *piece)
{
    const mw_statistics *found = &piece->statistics;
    char text[MW_OWNER_BYTES];
    const char *names[] = {launch->prepared->kernel,
                           launch->prepared->label,
                           launch->prepared->direction,
                           stage_name(launch, piece),
                           piece->name,
                           piece->is_output ? "output" : "input",
                           mw_prepared_owner(launch->prepared, piece->run, text)};
    for (size_t i = 0; i < sizeof names / sizeof *names; i++)
        mw_csv_text(file, names[i]);
    if (piece->tile >= 0)
        fprintf(file, "%d,%" PRId64, piece->run, piece->tile);
    else
        fputc(',', file);
    fprintf(file, ",%s,%" PRId64 ",%" PRId64 ",", mw_dtype_name(piece->dtype), piece->region.rows,
            piece->region.columns);
    if (found->finite)
        fprintf(file, "%.9g,%.9g,%.9g", found->least, found->most,
                found->sum / (double)found->finite);
    else
        fputs(",,", file);
    fprintf(file, ",%" PRId64 ",%d,%d\n", found->nans.count + found->infinities.count,
            piece->is_auxiliary, piece->is_stored);
}

static void write_summary(FILE *file, const void *subject)
{
    const mw_archive *archive = subject;
    fputs("rank,step,launch,kernel,label,direction,stage,tensor,io,owner,task,tile,dtype,rows,"
          "columns,min,max,mean,non_finite,auxiliary,stored\n",
          file);
    for (int64_t l = 0; l < archive->launches.count; l++) {
        const mw_dumped_launch *launch = launch_at(archive, l);
        for (int64_t i = 0; i < launch->pieces.count; i++) {
            fprintf(file, "%d,%" PRId64 ",%" PRId64 ",", archive->rank, launch->step, l);
            write_row(file, launch, piece_at(launch, i));
        }
    }
}

static mw_status make_partial(mw_archive *archive)
{
    mw_path inside;
    if (*archive->partial)
        return MW_OK;
    MW_TRY(mw_path_format(inside, "%s/", archive->folder));
    mw_path_make_parents(inside);
    mw_status status = mw_path_partial(archive->partial, inside);
    if (status == MW_OK && mkdir(archive->partial, 0777) != 0)
        status = mw_fail(MW_ERROR_SYSTEM, "cannot write to %s: %m", archive->folder);
    if (status != MW_OK)
        *archive->partial = '\0';
    return status;
}

static mw_status store(mw_archive *archive, mw_dumped_launch *launch, int64_t number)
{
    bool has_values = false;
    for (int64_t i = 0; i < launch->pieces.count; i++)
        has_values |= piece_at(launch, i)->is_stored;
    if (!has_values)
        return MW_OK;
    mw_path path;
    struct stat written;
    MW_TRY(make_partial(archive));
    MW_TRY(mw_path_format(path, "%s/" TENSORS_FILE, archive->partial, number));
    mw_status status = mw_file_write(path, write_tensors, launch);
    if (status == MW_OK && stat(path, &written) == 0) {
        launch->file_bytes = written.st_size;
        return MW_OK;
    }
    status = status == MW_OK ? mw_fail_errno(path) : status;
    unlink(path);
    return status;
}

mw_status mw_archive_add(mw_archive *archive, mw_dumped_launch launch, mw_array *pieces)
{
    MW_TRY(mw_array_append(&archive->launches, &launch, 1, sizeof launch));
    int64_t number = archive->launches.count - 1;
    mw_dumped_launch *added = (mw_dumped_launch *)archive->launches.data + number;
    mw_prepared_retain(added->prepared);
    added->pieces = *pieces;
    mw_status status = store(archive, added, number);
    if (status != MW_OK) {
        added->pieces = (mw_array){0};
        added->outcome = "skipped";
        return status;
    }
    for (int64_t i = 0; i < pieces->count; i++)
        mw_piece_drop_data((mw_piece *)pieces->data + i);
    *pieces = (mw_array){0};
    return MW_OK;
}

/* A rename never replaces a folder that holds anything. */
static mw_status publish(mw_archive *archive, mw_path manifest)
{
    mw_path path;
    MW_TRY(make_partial(archive));
    MW_TRY(mw_path_format(path, "%s/summary.csv", archive->partial));
    MW_TRY(mw_file_write(path, write_summary, archive));
    MW_TRY(mw_path_format(path, "%s/manifest.json", archive->partial));
    MW_TRY(mw_file_write(path, write_manifest, archive));
    for (;;) {
        MW_TRY(mw_path_format(path, "%s/rank%d-window%" PRId64, archive->folder, archive->rank,
                              archive->next_window++));
        MW_TRY(mw_path_format(manifest, "%s/manifest.json", path));
        if (rename(archive->partial, path) == 0)
            return MW_OK;
        if (errno != ENOTEMPTY && errno != EEXIST && (errno != ENOTDIR || access(path, F_OK) != 0))
            return mw_fail(MW_ERROR_SYSTEM, "cannot write %s: %m", path);
    }
}

static void remove_partial(const mw_archive *archive)
{
    mw_path path;
    for (int64_t l = 0; l < archive->launches.count; l++)
        if (mw_path_format(path, "%s/" TENSORS_FILE, archive->partial, l) == MW_OK)
            unlink(path);
    for (int i = 0; i < 2; i++)
        if (mw_path_format(path, "%s/%s", archive->partial, i ? "manifest.json" : "summary.csv") ==
            MW_OK)
            unlink(path);
    rmdir(archive->partial);
}

mw_status mw_archive_publish(mw_archive *archive, mw_path manifest)
{
    mw_status status = publish(archive, manifest);
    if (status != MW_OK && *archive->partial)
        remove_partial(archive);
    for (int64_t l = 0; l < archive->launches.count; l++) {
        mw_prepared_release(launch_at(archive, l)->prepared);
        free(launch_at(archive, l)->pieces.data);
    }
    free(archive->launches.data);
    archive->launches = (mw_array){0};
    *archive->partial = '\0';
    return status;
}
