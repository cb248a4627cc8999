extern "C" __declspec(dllimport) const char* zlibVersion();

const char* version_of_zlib() { return zlibVersion(); }
