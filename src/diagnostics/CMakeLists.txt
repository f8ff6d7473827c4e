mw_layer(diagnostics SOURCES adapters.c ambient.c archive.c collect.c dumper.c filters.c output.c
                             pieces.c prepared.c profiler.c session.c trace.c)
