mw_layer(base SOURCES array.c cores.c environment.c error.c eventcount.c machine.c pages.c structs.c
         thread.c version.c)
