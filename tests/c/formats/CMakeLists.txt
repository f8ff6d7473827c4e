mw_test(weights test_weights.c)
