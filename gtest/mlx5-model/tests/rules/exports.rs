//! The rules for aliases and UMR keys.

use mlx5_model::library::abi::{BindMw, Mw, SendWr};
use mlx5_model::library::devx::{mlx5dv_create_mkey, mlx5dv_devx_obj_destroy};
use mlx5_model::library::memory::{Mr, ibv_dereg_mr};

use crate::rig::*;

const PASSWORD: u64 = 0x5ec2e7;
const BIND_ERROR: u32 = 6;

fn allow(device: &Device, key: u32) -> Option<Refused> {
    let fields = [
        (0, 16, 0xb16),
        (0x90, 16, 0xff01),
        (0xa0, 32, u64::from(key >> 8)),
        (0x100, 64, PASSWORD),
    ];
    device.general(&mailbox(64, &fields)).err()
}

#[derive(Clone, Copy)]
struct Alias {
    kind: u64,
    vhca: u16,
    key: u32,
    password: u64,
    pd: u32,
}

impl Alias {
    fn of(owner: &Device, key: u32, importer: &Device) -> Self {
        Self { kind: 0xff01, vhca: owner.vhca, key, password: PASSWORD, pd: importer.pd.handle }
    }

    fn create(self, importer: &Device) -> Result<u32, Refused> {
        let input = mailbox(
            80,
            &[
                (0, 16, 0xa00),
                (0x30, 16, self.kind),
                (0x60, 1, 1),
                (0x80, 16, self.vhca.into()),
                (0xa0, 32, (self.key >> 8).into()),
                (0x100, 64, self.password),
                (0x200, 32, self.pd.into()),
            ],
        );
        importer.create(&input).map(|(_, index)| index << 8)
    }
}

/// Binds `key` to the start of `region`, or frees it.
fn rebind(device: &Device, key: u32, region: Option<(&Mr, u64)>) -> u32 {
    let (queue, _peer) = Queue::connected(device, device);
    let mw = Mw { context: std::ptr::null(), pd: std::ptr::null(), rkey: key };
    let blank = SendWr { num_sge: 0, ..request(7, &device.buffer(1), 0, 0) };
    queue.post(&match region {
        Some((mr, length)) => SendWr {
            opcode: 8,
            bind_mw: BindMw {
                mw: &mw,
                rkey: key,
                mr: &**mr,
                addr: mr.addr,
                length,
                mw_access_flags: 7,
            },
            ..blank
        },
        None => SendWr { imm_data: key, ..blank },
    });
    queue.poll().unwrap().status
}

#[test]
fn rule_14_an_alias_needs_leave_and_the_right_names() {
    let (owner, importer) = (Device::open(""), Device::open(""));
    let region = owner.register(pages(ENTRY), ENTRY, ALL_RIGHTS);
    let (_key, key) = Ksm::over(&owner, &region).create(&owner);
    let alias = Alias::of(&owner, key, &importer);
    assert_eq!(alias.create(&importer).err(), BAD_PARAMETER);
    assert_eq!(allow(&importer, key), BAD_RESOURCE);
    assert_eq!(allow(&owner, key), None);
    assert_eq!(Alias { password: 1, ..alias }.create(&importer).err(), BAD_PARAMETER);
    assert_eq!(Alias { kind: 0xff02, ..alias }.create(&importer).err(), BAD_PARAMETER);
    assert_eq!(Alias { vhca: importer.vhca, ..alias }.create(&importer).err(), BAD_RESOURCE);
    assert_eq!(Alias { pd: owner.pd.handle, ..alias }.create(&importer).err(), BAD_RESOURCE);

    let (imported, local) = (alias.create(&importer).unwrap(), importer.buffer(8));
    poke(region.addr, 99u64);
    assert_eq!(importer.access(READ, local, region.addr, imported), 0);
    assert_eq!(peek::<u64>(local.addr), 99);
    assert_eq!(allow(&Device::open("export=n"), key), Some(Refused::Firmware(2)));
}

#[test]
fn rule_15_an_alias_takes_any_tag_and_fails_once_its_target_is_gone() {
    let (owner, importer) = (Device::open(""), Device::open(""));
    let region = owner.register(pages(ENTRY), ENTRY, ALL_RIGHTS);
    let (object, key) = Ksm::over(&owner, &region).create(&owner);
    assert_eq!(allow(&owner, key), None);
    let imported = Alias::of(&owner, key, &importer).create(&importer).unwrap();
    let local = importer.buffer(8);
    assert_eq!(importer.access(READ, local, region.addr, imported | 0x99), 0);
    assert_eq!(mlx5dv_devx_obj_destroy(object), 0);
    assert_eq!(Ksm::over(&owner, &region).create(&owner).1, key);
    assert_eq!(importer.access(READ, local, region.addr, imported), REMOTE_ACCESS);
}

#[test]
fn rule_15_an_alias_follows_its_umr_key() {
    let (owner, importer) = (Device::open(""), Device::open(""));
    let key = mlx5dv_create_mkey(&&*owner.pd).unwrap()[0];
    assert_eq!(allow(&owner, key), None);
    let imported = Alias::of(&owner, key, &importer).create(&importer).unwrap();
    let local = importer.buffer(8);
    let [first, second] = [(); 2].map(|()| owner.register(pages(64), 64, ALL_RIGHTS));
    for (bound, other) in [(&first, &second), (&second, &first)] {
        assert_eq!(rebind(&owner, key, Some((bound, 64))), 0);
        assert_eq!(importer.access(READ, local, bound.addr, imported), 0);
        assert_eq!(importer.access(READ, local, other.addr, imported), REMOTE_ACCESS);
    }
}

#[test]
fn rule_16_a_bind_is_limited_sets_the_tag_and_can_be_undone() {
    const ON_DEMAND: u32 = 64;
    let device = Device::open("");
    let region = device.register(pages(3 << 30), 3 << 30, ALL_RIGHTS | ON_DEMAND);
    let (key, local) = (mlx5dv_create_mkey(&&*device.pd).unwrap()[0], device.buffer(8));
    let read = |key| device.access(READ, local, region.addr, key);
    assert_eq!(read(key), REMOTE_ACCESS);
    assert_eq!(rebind(&device, key | 251, Some((&region, (2 << 30) + 1))), BIND_ERROR);
    assert_eq!(rebind(&device, key | 251, Some((&region, 2 << 30))), 0);
    assert_eq!((read(key), read(key | 251)), (REMOTE_ACCESS, 0));
    assert_eq!(rebind(&device, key | 251, None), 0);
    assert_eq!(read(key | 251), REMOTE_ACCESS);

    assert_eq!(rebind(&device, key, Some((&region, 8))), 0);
    assert_eq!(ibv_dereg_mr(region), libc::EBUSY);
}
