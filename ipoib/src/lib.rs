//! IP over InfiniBand.
