//! Giving a copy the owner, group and rights of the file that it replaces.

use ferrib::nfs::{self, Client, File};

use crate::common::{Context, Result};

pub const PERMISSIONS: u32 = 0o777;

/// At no step may anyone do more with `new` than with `old`. `new` starts as its owner's alone.
pub fn copy(client: &mut Client, old: &File, new: &File, context: &Context) -> Result {
    let (wanted, found) = (old.attributes(), new.attributes());
    let is_kept = |outcome: nfs::Result<()>, what: &str| match outcome {
        Err(error) if error.status().is_some() => {
            context.note(format_args!(
                "warning: the server does not let the copy have the old file's {what}"
            ));
            Ok(false)
        }
        outcome => outcome.map(|()| true),
    };
    let has_group = wanted.group == found.group
        || is_kept(client.set_owner(new, None, wanted.group.as_deref()), "group")?;
    // A mode after the ACL would widen it on some servers, and discard it on others.
    if !copy_acl(client, old, new, has_group)?
        && let Some(mode) = wanted.mode
    {
        // With another group, people move between the group and the others.
        let common = mode >> 3 & mode & 0o7;
        let mode = if has_group { mode & PERMISSIONS } else { mode & 0o700 | common << 3 | common };
        client.set_mode(new, mode)?;
    }
    // Last, since only the owner may make the other changes.
    if wanted.owner != found.owner {
        is_kept(client.set_owner(new, wanted.owner.as_deref(), None), "owner")?;
    }
    Ok(())
}

/// False if the mode must do in its place.
fn copy_acl(client: &mut Client, old: &File, new: &File, has_group: bool) -> Result<bool> {
    let Some(acl) = client.acl(old)? else { return Ok(false) };
    let acl = if has_group { acl } else { acl.for_another_group() };
    match client.set_acl(new, &acl) {
        Ok(()) => Ok(true),
        Err(error) if error.status().is_none() => Err(error.into()),
        // Linux makes one up from the mode where the filesystem has none, and takes none there.
        Err(_) if !acl.has_named_entries() => Ok(false),
        Err(error) => Err(format!(
            "{error}\nWithout the old file's ACL, the copy would be open to other people. Mend that \
             ACL on the server, or remove the file there first."
        )
        .into()),
    }
}
