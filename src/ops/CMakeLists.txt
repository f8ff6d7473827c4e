mw_layer(ops SOURCES moe/adapter.c moe/arguments.c moe/combine.c moe/exchange.c moe/gradients.c moe/moe.c
                     moe/plan.c moe/products.c moe/route.c moe/shape.c moe/stages.c moe/tensors.c
                     moe/reserve.c moe/tiling.c)
target_sources(mw_ops PRIVATE activation.c common.c stages/across_ranks.c stages/common.c
                              stages/matmul.c stages/rows.c)
target_sources(mw_ops PRIVATE mhc/collapse.c mhc/expand.c mhc/graph.c mhc/mhc.c mhc/mixes.c
                              mhc/project.c mhc/wide.c)
target_sources(mw_ops PRIVATE block/block.c block/graph.c block/shared.c dense/products.c
                              dense/stages.c router/arguments.c router/choose.c router/gate.c
                              router/gradient.c router/graph.c router/scores.c router/shape.c)
