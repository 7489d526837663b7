"""What a library takes from each system. The linker sees only these names, so it needs none of the system's files."""

from __future__ import annotations

_names = str.split

# Any of these may come from a kernel, where the processor has no instruction for it.
_MATHS_OF_DOUBLES = _names("""acos asin atan atan2 ceil cos cosh exp exp2 floor fma fmax fmin fmod log log10 log2
    nearbyint pow rint round sin sinh sqrt tan tanh trunc""")
_MATHS = [name + suffix for name in _MATHS_OF_DOUBLES for suffix in ("", "f")]
_WASM_MATHS = [name + suffix for name in _names("cos exp fmod log pow sin tanh") for suffix in ("", "f")]
_MEMORY = _names("calloc free malloc memcmp memcpy memmove memset strcmp strlen")
_POSIX = _names("close getpid lseek mmap munmap open sched_yield")
_LINUX = _names("madvise read sysinfo")
_THREADS = _names("""pthread_create pthread_join pthread_getspecific pthread_setspecific pthread_key_create
    pthread_key_delete pthread_mutex_destroy pthread_mutex_init pthread_mutex_lock pthread_mutex_unlock""")
_CONDITIONS = _names("pthread_cond_broadcast pthread_cond_destroy pthread_cond_init pthread_cond_wait")
_LOADER = _names("dladdr dlclose dlopen")
_GNU_MATHS = [*_MATHS, "sincos", "sincosf"]
_OTHER_LINUX = ["clock_gettime", "getauxval", "sched_getaffinity"]
_KERNEL32 = _names("""AcquireSRWLockExclusive CloseHandle CreateFileMappingW CreateFileW CreateThread FlsAlloc FlsFree
    FlsGetValue FlsSetValue FreeLibrary GetCurrentProcessId GetFileSizeEx GetLogicalProcessorInformation
    GetModuleFileNameW GetModuleHandleExW GetSystemTimePreciseAsFileTime GlobalMemoryStatusEx MapViewOfFile
    MultiByteToWideChar ReleaseSRWLockExclusive SleepConditionVariableSRW SwitchToThread UnmapViewOfFile VirtualAlloc
    VirtualFree WaitForSingleObject WakeAllConditionVariable WideCharToMultiByte""")
_APPLE = _names("""__sincos_stret __sincosf_stret __chkstk_darwin bzero clock_gettime dladdr dlclose dlopen
    memset_pattern16 sysctlbyname""")

# By system, library and symbol version, which is "" where there are none.
IMPORTS: dict[str, dict[str, dict[str, list[str]]]] = {
    "linux-x86_64": {
        "libc.so.6": {
            "GLIBC_2.2.5": [*_MEMORY, *_POSIX, *_LINUX],
            "GLIBC_2.3.4": ["sched_getaffinity"],
            "GLIBC_2.17": ["clock_gettime"],
        },
        "libm.so.6": {"GLIBC_2.2.5": _GNU_MATHS},
        "libpthread.so.0": {"GLIBC_2.2.5": _THREADS, "GLIBC_2.3.2": _CONDITIONS},
        "libdl.so.2": {"GLIBC_2.2.5": _LOADER},
    },
    "linux-aarch64": {
        "libc.so.6": {"GLIBC_2.17": [*_MEMORY, *_POSIX, *_LINUX, *_OTHER_LINUX]},
        "libm.so.6": {"GLIBC_2.17": _GNU_MATHS},
        "libpthread.so.0": {"GLIBC_2.17": [*_THREADS, *_CONDITIONS]},
        "libdl.so.2": {"GLIBC_2.17": _LOADER},
    },
    "android-arm64": {
        "libc.so": {"": [*_MEMORY, *_POSIX, *_LINUX, *_OTHER_LINUX, *_THREADS, *_CONDITIONS]},
        "libm.so": {"": _GNU_MATHS},
        "libdl.so": {"": _LOADER},
    },
    "windows-x86_64": {"kernel32.dll": {"": _KERNEL32}, "ucrtbase.dll": {"": [*_MEMORY, *_MATHS]}},
    "wasm32": {"env": {"": [*_WASM_MATHS, "start_thread", "entropy"]}},
    "ios-arm64": {"/usr/lib/libSystem.B.dylib": {"": [*_MEMORY, *_MATHS, *_POSIX, *_THREADS, *_CONDITIONS, *_APPLE]}},
}
