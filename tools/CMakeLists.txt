include(GNUInstallDirs)

add_executable(mwrun mwrun/mwrun.c mwrun/orphans.c $<TARGET_OBJECTS:mw_base>)
target_link_libraries(mwrun PRIVATE Threads::Threads)
install(TARGETS mwrun RUNTIME DESTINATION ${CMAKE_INSTALL_BINDIR})
