#include "diagnostics/text.h"

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

/* The bytes of the character at `text`, or 0 if they are not UTF-8. */
static int character_bytes(const unsigned char *text)
{
    if (*text < 0x80)
        return 1;
    if (*text < 0xc2 || *text > 0xf4)
        return 0;
    int bytes = 2 + (*text >= 0xe0) + (*text >= 0xf0);
    uint32_t code = *text & 0x7fU >> bytes;
    for (int i = 1; i < bytes; i++) {
        if ((text[i] & 0xc0) != 0x80)
            return 0;
        code = code << 6 | (text[i] & 0x3fU);
    }
    static const uint32_t least[] = {0, 0, 0x80, 0x800, 0x10000};
    return code < least[bytes] || code > 0x10ffff || (code >= 0xd800 && code < 0xe000) ? 0 : bytes;
}

/* Writes what stands between the quotes. */
static void write_escaped(FILE *file, const char *text, bool is_json)
{
    for (const unsigned char *at = (const unsigned char *)text; *at;) {
        int bytes = character_bytes(at);
        if (*at == '"' || (is_json && *at == '\\'))
            putc_unlocked(is_json ? '\\' : '"', file);
        if (!bytes)
            fputs("\xef\xbf\xbd", file);
        else if (is_json && *at < ' ')
            fprintf(file, "\\u%04x", *at);
        else
            fwrite_unlocked(at, 1, (size_t)bytes, file);
        at += bytes ? bytes : 1;
    }
}

void mw_json_text(FILE *file, const char *text)
{
    if (!text) {
        fputs("null", file);
        return;
    }
    fputc('"', file);
    write_escaped(file, text, true);
    fputc('"', file);
}

void mw_json_field(FILE *file, const char *key, const char *text)
{
    fprintf(file, ",\"%s\":", key);
    mw_json_text(file, text);
}

void mw_csv_text(FILE *file, const char *text)
{
    if (text && *text) {
        fputs(strchr("=+-@\t\r", *text) ? "\"'" : "\"", file);
        write_escaped(file, text, false);
        fputc('"', file);
    }
    fputc(',', file);
}
