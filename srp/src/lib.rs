//! A SCSI RDMA Protocol initiator and target.
