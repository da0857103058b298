//! A register-level software ConnectX and its fabric.

mod iommu;
