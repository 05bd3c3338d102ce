//! The structs and constants.

use std::ffi::{c_int, c_void};

use rdma_core_sys::{c_constants, c_types, ibv_ah, ibv_pd};

/// An object of the firmware. Only the library knows what it holds.
#[repr(C)]
pub struct mlx5dv_devx_obj([u8; 0]);

c_types! {
    struct mlx5dv_context_attr {
        flags: u32,
        comp_mask: u64,
    }

    struct mlx5dv_pd {
        pdn: u32,
        comp_mask: u64,
    }

    struct mlx5dv_ah {
        av: *mut mlx5_wqe_av,
        comp_mask: u64,
    }

    struct mlx5dv_obj {
        unused as "qp..dm": [usize; 10],
        ah_in as "ah.in": *mut ibv_ah,
        ah_out as "ah.out": *mut mlx5dv_ah,
        pd_in as "pd.in": *mut ibv_pd,
        pd_out as "pd.out": *mut mlx5dv_pd,
    }

    struct mlx5dv_devx_umem {
        umem_id: u32,
    }

    struct mlx5dv_devx_uar {
        reg_addr: *mut c_void,
        base_addr: *mut c_void,
        page_id: u32,
        unused as "mmap_off..comp_mask": [u64; 2],
    }

    struct mlx5dv_devx_event_channel {
        fd: c_int,
    }

    struct mlx5dv_devx_async_event_hdr {
        cookie: u64,
    }

    struct mlx5_wqe_av {
        key: u64,
        dqp_dct: u32,
        stat_rate_sl: u8,
        fl_mlid: u8,
        rlid: u16,
        reserved0: [u8; 4],
        rmac: [u8; 6],
        tclass: u8,
        hop_limit: u8,
        grh_gid_fl: u32,
        rgid: [u8; 16],
    }

    struct mlx5_wqe_ctrl_seg {
        opmod_idx_opcode: u32,
        qpn_ds: u32,
        unused as "signature..dci_stream_channel_id": [u8; 3],
        fm_ce_se: u8,
        imm: u32,
    }

    struct mlx5_wqe_raddr_seg {
        raddr: u64,
        rkey: u32,
        reserved: u32,
    }

    struct mlx5_wqe_data_seg {
        byte_count: u32,
        lkey: u32,
        addr: u64,
    }

    struct mlx5_wqe_atomic_seg {
        swap_add: u64,
        compare: u64,
    }

    struct mlx5_wqe_srq_next_seg {
        rsvd0: [u8; 2],
        next_wqe_index: u16,
        signature: u8,
        rsvd1: [u8; 11],
    }

    struct mlx5_cqe64 {
        unused as "rsvd0..vlan_info": [u8; 32],
        srqn_uidx: u32,
        imm_inval_pkey: u32,
        application as "app..app_info": [u8; 4],
        byte_cnt: u32,
        timestamp: u64,
        sop_drop_qpn: u32,
        wqe_counter: u16,
        signature: u8,
        op_own: u8,
    }

    struct mlx5_err_cqe {
        rsvd0: [u8; 32],
        srqn: u32,
        rsvd1: [u8; 18],
        vendor_err_synd: u8,
        syndrome: u8,
        s_wqe_opcode_qpn: u32,
        wqe_counter: u16,
        signature: u8,
        op_own: u8,
    }
}

c_constants! {
    u64 {
        MLX5DV_OBJ_AH = 1 << 5,
        MLX5DV_OBJ_PD = 1 << 6,
    }
    u32 {
        MLX5DV_CONTEXT_FLAGS_DEVX = 1,
        MLX5DV_UAR_ALLOC_TYPE_BF = 0,
        MLX5DV_UAR_ALLOC_TYPE_NC = 1,
        MLX5DV_DEVX_CREATE_EVENT_CHANNEL_FLAGS_OMIT_EV_DATA = 1,
        MLX5_INLINE_SEG = 1 << 31,
        MLX5_CQ_DB_REQ_NOT = 0,
    }
    usize {
        MLX5_RCV_DBR = 0,
        MLX5_SND_DBR = 1,
        MLX5_SEND_WQE_BB = 64,
        MLX5_CQ_DOORBELL = 0x20,
    }
    u8 {
        MLX5_OPCODE_RDMA_WRITE = 0x08,
        MLX5_OPCODE_SEND_IMM = 0x0b,
        MLX5_OPCODE_RDMA_READ = 0x10,
        MLX5_OPCODE_ATOMIC_CS = 0x11,
        MLX5_OPCODE_ATOMIC_FA = 0x12,
        MLX5_OPCODE_ATOMIC_MASKED_CS = 0x14,
        MLX5_OPCODE_ATOMIC_MASKED_FA = 0x15,
        MLX5_WQE_CTRL_CQ_UPDATE = 2 << 2,
        MLX5_WQE_CTRL_FENCE = 4 << 5,
        MLX5_INLINE_SCATTER_32 = 4,
        MLX5_CQE_OWNER_MASK = 1,
        MLX5_CQE_REQ = 0,
        MLX5_CQE_RESP_SEND = 2,
        MLX5_CQE_RESP_SEND_IMM = 3,
        MLX5_CQE_REQ_ERR = 13,
        MLX5_CQE_RESP_ERR = 14,
        MLX5_CQE_INVALID = 15,
        MLX5_CQE_SYNDROME_LOCAL_LENGTH_ERR = 0x01,
        MLX5_CQE_SYNDROME_LOCAL_QP_OP_ERR = 0x02,
        MLX5_CQE_SYNDROME_LOCAL_PROT_ERR = 0x04,
        MLX5_CQE_SYNDROME_WR_FLUSH_ERR = 0x05,
        MLX5_CQE_SYNDROME_BAD_RESP_ERR = 0x10,
        MLX5_CQE_SYNDROME_LOCAL_ACCESS_ERR = 0x11,
        MLX5_CQE_SYNDROME_REMOTE_INVAL_REQ_ERR = 0x12,
        MLX5_CQE_SYNDROME_REMOTE_ACCESS_ERR = 0x13,
        MLX5_CQE_SYNDROME_REMOTE_OP_ERR = 0x14,
        MLX5_CQE_SYNDROME_TRANSPORT_RETRY_EXC_ERR = 0x15,
        MLX5_CQE_SYNDROME_RNR_RETRY_EXC_ERR = 0x16,
        MLX5_CQE_SYNDROME_REMOTE_ABORTED_ERR = 0x22,
    }
}
