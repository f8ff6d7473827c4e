include(GNUInstallDirs)

add_executable(mwrun mwrun/mwrun.c mwrun/cores.c)
install(TARGETS mwrun RUNTIME DESTINATION ${CMAKE_INSTALL_BINDIR})
