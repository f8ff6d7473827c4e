mw_layer(formats SOURCES format.c quantize.c weight.c)
