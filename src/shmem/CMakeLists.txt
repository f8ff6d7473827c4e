mw_layer(shmem SOURCES absent.c access.c admission.c blocks.c collectives.c group.c health.c id.c
         launcher.c local.c open.c process.c segment.c siphash.c socket.c star.c step.c)
