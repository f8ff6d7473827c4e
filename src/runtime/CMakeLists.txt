mw_layer(runtime SOURCES arguments.c binding.c call.c capacity.c checker.c cpu.c cpu_scheduler.c
                         headers.c hook.c pool.c program.c regions.c registry.c saved.c sending.c
                         shrink.c topology.c watch.c worker.c workspace.c)
