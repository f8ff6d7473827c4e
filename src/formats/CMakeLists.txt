mw_layer(formats SOURCES format.c weight.c)
