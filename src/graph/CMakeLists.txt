mw_layer(graph SOURCES add_stage.c add_tensor.c builder.c compile.c describe.c events.c image.c
                       index.c names.c planner.c verify_order.c verify_stages.c)
