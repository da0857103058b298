//! PCI access through VFIO, DMA memory and the ConnectX (mlx5) driver.
