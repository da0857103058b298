//! Safe RDMA verbs with a polling datapath.
