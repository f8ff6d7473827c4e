mw_layer(diagnostics SOURCES adapters.c ambient.c archive.c collect.c dumper.c files.c filters.c
                             pieces.c prepared.c profiler.c session.c text.c trace.c)
