//! The commands. Each module has its `Args` and a `run`.

use crate::frame::{Context, Result};

/// Declares each command once: its help line, its name and its module.
macro_rules! commands {
    ($($(#[$help:meta])* $name:ident => $module:ident,)*) => {
        #[derive(Debug, clap::Subcommand)]
        pub enum Command {
            $($(#[$help])* $name($module::Args),)*
        }

        impl Command {
            pub fn run(self, context: &Context) -> Result {
                match self {
                    $(Self::$name(args) => $module::run(args, context),)*
                }
            }
        }
    };
}

commands! {}
