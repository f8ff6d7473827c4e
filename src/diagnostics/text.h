/* Writing names into the tools' files, so that those which users chose stay plain text. */
#ifndef MW_DIAGNOSTICS_TEXT_H
#define MW_DIAGNOSTICS_TEXT_H

#include <stdio.h>

/* A JSON string, or null. Bytes that are not UTF-8 become U+FFFD. */
void mw_json_text(FILE *file, const char *text);

/* `,"key":` and such a string. */
void mw_json_field(FILE *file, const char *key, const char *text);

/* A CSV cell and a comma. A spreadsheet does not take it for a formula. */
void mw_csv_text(FILE *file, const char *text);

#endif
