/* What the stand-ins export, with rdma-core's symbol versions. All the code is in libibverbs.so.1.
 * libmlx5.so.1 depends on it, and holds only the names of the versions. */
VERSION {
    IBVERBS_1.0 { ibv_create_comp_channel; ibv_destroy_comp_channel; };
    IBVERBS_1.1 { ibv_ack_async_event; ibv_ack_cq_events; ibv_alloc_pd; ibv_close_device;
        ibv_create_ah; ibv_create_cq; ibv_create_qp; ibv_create_srq; ibv_dealloc_pd; ibv_dereg_mr;
        ibv_destroy_ah; ibv_destroy_cq; ibv_destroy_qp; ibv_destroy_srq; ibv_event_type_str;
        ibv_fork_init; ibv_free_device_list; ibv_get_async_event; ibv_get_cq_event;
        ibv_get_device_guid; ibv_get_device_list; ibv_get_device_name; ibv_modify_qp;
        ibv_node_type_str; ibv_open_device; ibv_query_device; ibv_query_gid; ibv_query_pkey;
        ibv_query_port; ibv_query_qp; ibv_reg_mr; ibv_resolve_eth_l2_from_gid; ibv_wc_status_str; };
    IBVERBS_1.7 { ibv_reg_mr_iova; };
    IBVERBS_1.8 { ibv_reg_mr_iova2; };
    IBVERBS_1.9 { ibv_get_device_index; };
    IBVERBS_1.10 { ibv_query_ece; ibv_set_ece; };
    IBVERBS_1.11 { _ibv_query_gid_ex; _ibv_query_gid_table; };
    IBVERBS_1.12 { ibv_reg_dmabuf_mr; };
    IBVERBS_1.13 { ibv_is_fork_initialized; };
    IBVERBS_1.16 { ibv_query_port_speed; };
    MLX5_1.0 { mlx5dv_query_device; };
    MLX5_1.1 { mlx5dv_create_cq; };
    MLX5_1.2 { mlx5dv_init_obj; };
    MLX5_1.3 { mlx5dv_create_qp; };
    MLX5_1.7 { mlx5dv_devx_alloc_uar; mlx5dv_devx_free_uar; mlx5dv_devx_general_cmd;
        mlx5dv_devx_obj_create; mlx5dv_devx_obj_destroy; mlx5dv_devx_obj_modify;
        mlx5dv_devx_obj_query; mlx5dv_devx_query_eqn; mlx5dv_devx_umem_dereg; mlx5dv_devx_umem_reg;
        mlx5dv_open_device; };
    MLX5_1.8 { mlx5dv_devx_qp_modify; mlx5dv_devx_qp_query; mlx5dv_is_supported; };
    MLX5_1.10 { mlx5dv_create_mkey; mlx5dv_destroy_mkey; };
    MLX5_1.11 { mlx5dv_devx_create_event_channel; mlx5dv_devx_destroy_event_channel;
        mlx5dv_devx_get_event; mlx5dv_devx_subscribe_devx_event; };
    MLX5_1.25 { mlx5dv_get_data_direct_sysfs_path; mlx5dv_reg_dmabuf_mr; };
    MLX5_MODEL { global: mlx5_model_*; local: stand_in_*; _R*; _ZN*; __rust*; rust_*; };
}

/* These have no version, so that they stand in for any of libc's. */
access = stand_in_access;
stat = stand_in_stat;
__xstat = stand_in_xstat;
