// The symbols that NVIDIA's bindings look up by name. Each hands its arguments, all of which are
// integers or pointers, to Python. The driver's other functions are found through the first.
long (*dispatch)(const char *, const long *);

#define FORWARD(name)                                                                          \
    long name(long a, long b, long c, long d, long e, long f, long g, long h, long i, long j,  \
              long k, long l, long m, long n, long o, long p, long q, long r) {                \
        return dispatch(#name, (long[]){a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r}); \
    }

FORWARD(cuGetProcAddress_v2)
FORWARD(cuDriverGetVersion)
FORWARD(cublasCreate_v2)
FORWARD(cublasSetStream_v2)
FORWARD(cublasSetWorkspace_v2)
FORWARD(cublasSgemmStridedBatched_64)
FORWARD(cublasDgemmStridedBatched_64)
FORWARD(cufftCreate)
FORWARD(cufftDestroy)
FORWARD(cufftSetAutoAllocation)
FORWARD(cufftMakePlanMany64)
FORWARD(cufftSetWorkArea)
FORWARD(cufftSetStream)
FORWARD(cufftExecC2C)
FORWARD(cufftExecZ2Z)
