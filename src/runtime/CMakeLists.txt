mw_layer(runtime SOURCES binding.c call.c checker.c cpu.c headers.c hook.c pool.c program.c
                         regions.c registry.c saved.c cpu_scheduler.c sending.c shrink.c watch.c
                         worker.c workspace.c)
