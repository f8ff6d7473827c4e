# Run as a script after the library is linked. python/megaweave/_manifest.py reads the result.
file(SHA256 "${FOLDER}/${LIBRARY}" SHA256)
configure_file("${CMAKE_CURRENT_LIST_DIR}/manifest.json.in" "${FOLDER}/manifest.json" @ONLY)
file(TOUCH "${FOLDER}/manifest.json")
