mw_test(graph test_graph.c)
mw_test(verifier test_verifier.c)
