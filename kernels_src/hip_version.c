/* Compiled for its log alone: hiprtcVersion gives the version of the interface, not of ROCm. */
#define TEXT(x) #x
#define VALUE(x) TEXT(x)
#pragma message "HIP " VALUE(HIP_VERSION_MAJOR) "." VALUE(HIP_VERSION_MINOR) "." VALUE(HIP_VERSION_PATCH)
