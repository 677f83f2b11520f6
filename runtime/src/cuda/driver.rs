//! The calls of NVIDIA's driver that we make, looked up at run time.

use std::ffi::{CStr, c_char, c_void};
use std::sync::OnceLock;

use libloading::Library;

use super::pool::PoolProperties;
use crate::Error;

/// A context, stream, event, module, function or graph.
pub type Handle = usize;

/// Names an allocation to another process.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct IpcHandle(pub [u8; 64]);

const NOT_READY: i32 = 600;
pub const PEER_ACCESS_ALREADY_ENABLED: i32 = 704;
const NOT_SUPPORTED: i32 = 801;

/// Each text completes "CUDA could not ...".
macro_rules! calls {
    ($($name:ident $action:literal = $symbol:ident($($argument:ident: $type:ty),*);)*) => {
        pub struct Driver {
            library: Library,
            $($name: Option<unsafe extern "C" fn($($type),*) -> i32>,)*
        }

        impl Driver {
            fn new(library: Library) -> Self {
                // SAFETY: the signatures are those of cuda.h.
                Self {
                    $($name: unsafe { library.get(stringify!($symbol)) }.ok().map(|call| *call),)*
                    library,
                }
            }

            $(
                /// # Safety
                /// As the driver's manual says for this call.
                #[inline]
                #[allow(clippy::too_many_arguments)]
                pub unsafe fn $name(&self, $($argument: $type),*) -> Result<(), Error> {
                    match self.$name.map_or(NOT_SUPPORTED, |call| unsafe { call($($argument),*) }) {
                        0 => Ok(()),
                        code => Err(self.error($action, code)),
                    }
                }
            )*
        }
    };
}

type Arguments = *mut *mut c_void;

calls! {
    init "start" = cuInit(flags: u32);
    version "tell its version" = cuDriverGetVersion(version: *mut i32);
    device_count "count the GPUs" = cuDeviceGetCount(count: *mut i32);
    device "find a GPU" = cuDeviceGet(device: *mut i32, ordinal: i32);
    device_name "name a GPU" = cuDeviceGetName(name: *mut c_char, length: i32, device: i32);
    bus_id "locate a GPU" = cuDeviceGetPCIBusId(id: *mut c_char, length: i32, device: i32);
    attribute "describe a GPU" = cuDeviceGetAttribute(value: *mut i32, which: u32, device: i32);
    can_access_peer "ask about peer access" = cuDeviceCanAccessPeer(can: *mut i32, device: i32, peer: i32);
    retain_context "open a GPU" = cuDevicePrimaryCtxRetain(context: *mut Handle, device: i32);
    current_context "select a GPU" = cuCtxGetCurrent(context: *mut Handle);
    push_context "select a GPU" = cuCtxPushCurrent_v2(context: Handle);
    pop_context "select a GPU" = cuCtxPopCurrent_v2(context: *mut Handle);
    enable_peer_access "enable peer access" = cuCtxEnablePeerAccess(peer: Handle, flags: u32);

    memory_info "tell its free memory" = cuMemGetInfo_v2(free: *mut usize, total: *mut usize);
    allocate "allocate memory" = cuMemAlloc_v2(address: *mut u64, bytes: usize);
    free "free memory" = cuMemFree_v2(address: u64);
    create_pool "allocate memory" = cuMemPoolCreate(pool: *mut Handle, properties: *const PoolProperties);
    share_pool "enable peer access" = cuMemPoolSetAccess(pool: Handle, access: *const [u32; 3], count: usize);
    destroy_pool "free memory" = cuMemPoolDestroy(pool: Handle);
    allocate_from "allocate memory" = cuMemAllocFromPoolAsync(address: *mut u64, bytes: usize, pool: Handle, stream: Handle);
    free_on "free memory" = cuMemFreeAsync(address: u64, stream: Handle);
    allocate_host "allocate host memory" = cuMemHostAlloc(memory: *mut *mut c_void, bytes: usize, flags: u32);
    host_address "map host memory" = cuMemHostGetDevicePointer_v2(address: *mut u64, memory: *mut c_void, flags: u32);
    write "copy to a GPU" = cuMemcpyHtoDAsync_v2(to: u64, from: *const u8, bytes: usize, stream: Handle);
    read "copy from a GPU" = cuMemcpyDtoHAsync_v2(to: *mut u8, from: u64, bytes: usize, stream: Handle);
    copy "copy on a GPU" = cuMemcpyDtoDAsync_v2(to: u64, from: u64, bytes: usize, stream: Handle);
    fill "fill memory" = cuMemsetD8Async(address: u64, byte: u8, bytes: usize, stream: Handle);
    export "share memory through IPC" = cuIpcGetMemHandle(handle: *mut IpcHandle, address: u64);
    import "map a peer's memory through IPC" = cuIpcOpenMemHandle_v2(address: *mut u64, handle: IpcHandle, flags: u32);
    close_import "unmap a peer's memory" = cuIpcCloseMemHandle(address: u64);

    load_module "load the kernel" = cuModuleLoadData(module: *mut Handle, image: *const u8);
    function "load the kernel" = cuModuleGetFunction(function: *mut Handle, module: Handle, name: *const c_char);
    occupancy "work out the occupancy" = cuOccupancyMaxActiveBlocksPerMultiprocessor(blocks: *mut i32, function: Handle, threads: i32, shared: usize);
    launch "launch the kernel" = cuLaunchKernel(function: Handle, blocks: u32, grid_y: u32, grid_z: u32, threads: u32, block_y: u32, block_z: u32, shared: u32, stream: Handle, arguments: Arguments, extra: Arguments);
    launch_cooperative "launch the kernel" = cuLaunchCooperativeKernel(function: Handle, blocks: u32, grid_y: u32, grid_z: u32, threads: u32, block_y: u32, block_z: u32, shared: u32, stream: Handle, arguments: Arguments);

    create_stream "create a stream" = cuStreamCreate(stream: *mut Handle, flags: u32);
    destroy_stream "destroy a stream" = cuStreamDestroy_v2(stream: Handle);
    query_stream "finish its work" = cuStreamQuery(stream: Handle);
    finish_stream "finish its work" = cuStreamSynchronize(stream: Handle);
    wait_for_event "order two streams" = cuStreamWaitEvent(stream: Handle, event: Handle, flags: u32);
    create_event "create an event" = cuEventCreate(event: *mut Handle, flags: u32);
    destroy_event "destroy an event" = cuEventDestroy_v2(event: Handle);
    record_event "record an event" = cuEventRecordWithFlags(event: Handle, stream: Handle, flags: u32);
    query_event "finish its work" = cuEventQuery(event: Handle);
    elapsed "time its work" = cuEventElapsedTime(milliseconds: *mut f32, start: Handle, end: Handle);

    capture_info "ask about graph capture" = cuStreamGetCaptureInfo_v2(stream: Handle, status: *mut u32, id: *mut u64, graph: *mut Handle, nodes: *mut Handle, count: *mut usize);
    exchange_capture_mode "set the capture mode" = cuThreadExchangeStreamCaptureMode(mode: *mut u32);
    begin_capture "start to capture a graph" = cuStreamBeginCapture_v2(stream: Handle, mode: u32);
    end_capture "capture a graph" = cuStreamEndCapture(stream: Handle, graph: *mut Handle);
    instantiate "instantiate a graph" = cuGraphInstantiateWithFlags(executable: *mut Handle, graph: Handle, flags: u64);
    upload_graph "upload a graph" = cuGraphUpload(executable: Handle, stream: Handle);
    replay "replay a graph" = cuGraphLaunch(executable: Handle, stream: Handle);
    destroy_graph "destroy a graph" = cuGraphDestroy(graph: Handle);
    destroy_executable "destroy a graph" = cuGraphExecDestroy(executable: Handle);
}

impl Driver {
    /// Loads and starts the driver on first use.
    pub fn get() -> Result<&'static Self, Error> {
        static DRIVER: OnceLock<Result<Driver, String>> = OnceLock::new();
        // SAFETY: the driver's initializers have no preconditions.
        let driver = DRIVER.get_or_init(|| unsafe {
            let library = Library::new("libcuda.so.1");
            let driver = Self::new(library.or(Err("NVIDIA's driver (libcuda) is not installed"))?);
            driver.init(0).map(|()| driver).map_err(|error| error.to_string())
        });
        driver.as_ref().map_err(|reason| Error::NoGpu(reason.clone()))
    }

    #[cold]
    fn error(&self, action: &'static str, code: i32) -> Error {
        type Describe = unsafe extern "C" fn(i32, *mut *const c_char) -> i32;
        let mut text = std::ptr::null();
        // SAFETY: the signature is that of cuda.h, and the text lives as long as the driver.
        let reason = unsafe {
            let describe = self.library.get::<Describe>("cuGetErrorString");
            let known = describe.is_ok_and(|describe| describe(code, &raw mut text) == 0);
            if known { CStr::from_ptr(text) } else { c"unknown error" }
        };
        Error::Cuda { action, code, reason: format!("{} ({code})", reason.to_string_lossy()) }
    }
}

/// The value that a call stores through a pointer.
pub fn made<T: Default>(call: impl FnOnce(*mut T) -> Result<(), Error>) -> Result<T, Error> {
    let mut value = T::default();
    call(&raw mut value).map(|()| value)
}

/// The answer of a query of a stream or an event.
pub fn is_done(query: Result<(), Error>) -> Result<bool, Error> {
    match query {
        Err(Error::Cuda { code: NOT_READY, .. }) => Ok(false),
        other => other.map(|()| true),
    }
}
