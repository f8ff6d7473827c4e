mw_layer(base SOURCES bell.c dtype.c environment.c error.c machine.c pages.c version.c)
