//! Flags and enumerations. The bits of field masks are declared with their fields.

use ucs::Status;

use super::expect;

macro_rules! constants {
    ($($type:ty { $($name:ident = $value:expr,)* })*) => {
        $($(pub(crate) const $name: $type = $value;)*)*

        fn probe_constants(probe: &mut String) {
            $($(expect(probe, stringify!($name), $name);)*)*
        }
    };
}

constants! {
    i8 {
        UCS_OK = 0,
        UCS_INPROGRESS = 1,
        UCS_ERR_LAST = -100,
    }
    usize {
        UCP_ENTITY_NAME_MAX = 32,
    }
    u32 {
        UCP_API_MAJOR = 1,
        UCP_API_MINOR = 22,
        UCS_THREAD_MODE_SINGLE = 0,
        UCS_THREAD_MODE_MULTI = 2,
        UCS_MEMORY_TYPE_HOST = 0,
        UCS_MEMORY_TYPE_CUDA = 1,
        UCS_MEMORY_TYPE_CUDA_MANAGED = 2,
        UCS_MEMORY_TYPE_UNKNOWN = 10,
        UCS_CONFIG_PRINT_CONFIG = 1,
        UCS_CONFIG_PRINT_HEADER = 1 << 1,
        UCS_CONFIG_PRINT_DOC = 1 << 2,
        UCP_WAKEUP_EDGE = 1 << 16,
        UCP_WORKER_ADDRESS_FLAG_NET_ONLY = 1,
        UCP_EP_PARAMS_FLAGS_CLIENT_SERVER = 1,
        UCP_EP_PARAMS_FLAGS_SEND_CLIENT_ID = 1 << 2,
        UCP_EP_CLOSE_FLAG_FORCE = 1,
        UCP_EP_CLOSE_MODE_FORCE = 0,
        UCP_MEM_MAP_NONBLOCK = 1,
        UCP_MEM_MAP_ALLOCATE = 1 << 1,
        UCP_MEM_MAP_FIXED = 1 << 2,
        UCP_MEM_MAP_SYMMETRIC_RKEY = 1 << 3,
        UCP_MEM_MAP_LOCK = 1 << 4,
        UCP_MEM_MAP_PROT_LOCAL_WRITE = 1 << 1,
        UCP_MEM_MAP_PROT_REMOTE_READ = 1 << 8,
        UCP_MEM_MAP_PROT_REMOTE_WRITE = 1 << 9,
        UCP_AM_FLAG_PERSISTENT_DATA = 1 << 1,
        UCP_AM_SEND_FLAG_REPLY = 1,
        UCP_AM_SEND_FLAG_EAGER = 1 << 1,
        UCP_AM_SEND_FLAG_RNDV = 1 << 2,
        UCP_CB_PARAM_FLAG_DATA = 1,
        UCP_STREAM_RECV_FLAG_WAITALL = 1,
        UCP_ATOMIC_OP_ADD = 0,
        UCP_ATOMIC_OP_SWAP = 1,
        UCP_ATOMIC_OP_CSWAP = 2,
        UCP_ATOMIC_OP_AND = 3,
        UCP_ATOMIC_OP_OR = 4,
        UCP_ATOMIC_OP_XOR = 5,
        UCP_ATOMIC_OP_LAST = 6,
        UCP_ATOMIC_POST_OP_ADD = 0,
        UCP_ATOMIC_POST_OP_AND = 1,
        UCP_ATOMIC_POST_OP_OR = 2,
        UCP_ATOMIC_POST_OP_XOR = 3,
        UCP_OP_ATTR_FIELD_REQUEST = 1,
        UCP_OP_ATTR_FIELD_CALLBACK = 1 << 1,
        UCP_OP_ATTR_FIELD_DATATYPE = 1 << 3,
        UCP_OP_ATTR_FIELD_FLAGS = 1 << 4,
        UCP_OP_ATTR_FIELD_REPLY_BUFFER = 1 << 5,
        UCP_OP_ATTR_FIELD_MEMORY_TYPE = 1 << 6,
        UCP_OP_ATTR_FIELD_MEMH = 1 << 8,
        UCP_OP_ATTR_FIELD_REMOTE = 1 << 10,
        UCP_OP_ATTR_FLAG_NO_IMM_CMPL = 1 << 16,
        UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL = 1 << 18,
    }
    u64 {
        UCP_FEATURE_RMA = 1 << 1,
        UCP_FEATURE_AMO32 = 1 << 2,
        UCP_FEATURE_AMO64 = 1 << 3,
        UCP_FEATURE_WAKEUP = 1 << 4,
        UCP_FEATURE_EXPORTED_MEMH = 1 << 7,
        UCP_MEMH_PACK_FLAG_EXPORT = 1,
        UCP_AM_RECV_ATTR_FIELD_REPLY_EP = 1,
        UCP_AM_RECV_ATTR_FLAG_DATA = 1 << 16,
        UCP_AM_RECV_ATTR_FLAG_RNDV = 1 << 17,
        UCP_DATATYPE_CONTIG = 0,
        UCP_DATATYPE_IOV = 2,
        UCP_DATATYPE_SGL = 4,
        UCP_DATATYPE_GENERIC = 7,
        UCP_DATATYPE_SHIFT = 3,
        UCP_DATATYPE_CLASS_MASK = 7,
    }
}

pub(super) fn probe_values(probe: &mut String) {
    probe_constants(probe);
    // The older fetching operations are numbered as the newer ones.
    for (old, new) in ["FADD", "SWAP", "CSWAP", "FAND", "FOR", "FXOR", "LAST"].into_iter().zip(0..)
    {
        expect(probe, &format!("UCP_ATOMIC_FETCH_OP_{old}"), new);
    }
    expect(probe, "sizeof(ucs_status_t)", size_of::<Status>());
    let statuses = [
        ("NO_MESSAGE", Status::NoMessage),
        ("NO_RESOURCE", Status::NoResource),
        ("IO_ERROR", Status::Io),
        ("NO_MEMORY", Status::NoMemory),
        ("INVALID_PARAM", Status::InvalidParam),
        ("UNREACHABLE", Status::Unreachable),
        ("INVALID_ADDR", Status::InvalidAddress),
        ("MESSAGE_TRUNCATED", Status::Truncated),
        ("NO_ELEM", Status::NoElement),
        ("NO_DEVICE", Status::NoDevice),
        ("BUSY", Status::Busy),
        ("CANCELED", Status::Canceled),
        ("SHMEM_SEGMENT", Status::SharedMemory),
        ("ALREADY_EXISTS", Status::AlreadyExists),
        ("OUT_OF_RANGE", Status::OutOfRange),
        ("TIMED_OUT", Status::TimedOut),
        ("EXCEEDS_LIMIT", Status::ExceedsLimit),
        ("UNSUPPORTED", Status::Unsupported),
        ("REJECTED", Status::Rejected),
        ("NOT_CONNECTED", Status::NotConnected),
        ("CONNECTION_RESET", Status::ConnectionReset),
        ("ENDPOINT_TIMEOUT", Status::EndpointTimeout),
    ];
    for (name, status) in statuses {
        expect(probe, &format!("UCS_ERR_{name}"), status.code());
    }
}
