mw_layer(graph SOURCES builder.c compile.c describe.c events.c image.c add_stage.c verify_order.c verify_stages.c)
