mw_layer(base SOURCES array.c bell.c environment.c error.c machine.c pages.c structs.c
         thread.c version.c)
