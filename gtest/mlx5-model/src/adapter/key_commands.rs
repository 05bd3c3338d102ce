//! Making keys: regions, KSM keys, UMR keys and aliases.

use super::commands::first;
use super::keys::{Backing, Entry, Key, MAX_INDIRECTION, RESERVE_BASE};
use super::mailbox::{get, layout};
use super::{Adapter, Line, Outcome, Refusal, Status, firmware_requires, kernel_requires};
use crate::protocol::{Buffer, Id, Kind, Pages, Reply, access};

const MODE_KSM: u64 = 3;
const OBJECT_MKEY: u64 = 0xff01;
const ENTRIES_START: usize = 272;
/// The firmware's own bound is unknown. No adapter translates less than a page.
const LOG_MIN_ENTRY_SIZE: u64 = 12;
const MAX_BIND: u64 = 1 << 31;

layout! {
    CreateMkey {
        opcode: 0x0 / 16,
        input_mkey_index: 0x48 / 24,
        mkey_umem_valid: 0x61 / 1,
        free: 0x81 / 1,
        access_mode_4_2: 0x83 / 3,
        relaxed_ordering_write: 0x8d / 1,
        umr_en: 0x90 / 1,
        a: 0x91 / 1,
        rw: 0x92 / 1,
        rr: 0x93 / 1,
        lw: 0x94 / 1,
        lr: 0x95 / 1,
        access_mode_1_0: 0x96 / 2,
        qpn: 0xa0 / 24,
        mkey_7_0: 0xb8 / 8,
        pd: 0xe8 / 24,
        start_addr: 0x100 / 64,
        len: 0x140 / 64,
        translations_octword_size: 0x220 / 32,
        log_entity_size: 0x25a / 6,
        translations_octword_actual_size: 0x300 / 32,
    }
}

layout! {
    /// The 32 bytes before the access key.
    AllowAccess {
        opcode: 0x0 / 16,
        object_type: 0x90 / 16,
        object_id: 0xa0 / 32,
    }
}

layout! {
    /// The 32 bytes before the access key.
    CreateAlias {
        opcode: 0x0 / 16,
        obj_type: 0x30 / 16,
        alias_object: 0x60 / 1,
        vhca_id: 0x80 / 16,
        object_id: 0xa0 / 32,
    }
}

fn unknown(reason: &'static str) -> Refusal {
    Refusal::Firmware(Status::BadResource, reason)
}

fn access_key(input: &[u8], line: &mut Line) -> [u8; 32] {
    line.bytes("access_key", &input[32..64]);
    input[32..64].try_into().expect("32 bytes")
}

impl Adapter {
    /// A key at an automatic index, with an empty window and no rights.
    fn blank_key(&mut self, context: Id, pd: Id, backing: Backing) -> Key {
        let vhca = self.contexts[&context].settings.vhca;
        let index = self.keys.next_index(vhca);
        Key {
            vhca,
            index,
            tag: 0,
            pd,
            start: 0,
            length: 0,
            rights: 0,
            depth: 1,
            password: None,
            backing,
        }
    }

    fn add_key(&mut self, context: Id, kind: Kind, key: Key, line: &mut Line) -> Reply {
        let mut uses = vec![key.pd];
        if let Backing::Fixed { entries, .. } = &key.backing {
            uses.extend(entries.iter().map(|entry| entry.key));
        }
        let (id, value) = (self.add(context, kind, uses), key.value().into());
        line.add("mkey", value);
        self.keys.insert(id, key);
        Reply { id, value, ..Reply::default() }
    }

    pub(super) fn register_region(
        &mut self,
        context: Id,
        pd: Id,
        iova: u64,
        pages: Pages,
        line: &mut Line,
    ) -> Outcome {
        *line = Line::new("REG_MR").field("pd", pd).field("iova", iova);
        let memory = self.check_pages(context, pages, line)?;
        kernel_requires((iova ^ pages.address) & 0xfff == 0, "iova has another page offset")?;
        self.find(context, Kind::Pd, pd)?;
        let on_demand = pages.access & access::ON_DEMAND != 0;
        let blank = self.blank_key(context, pd, Backing::Region { memory, on_demand });
        let key = Key {
            tag: self.keys.next_tag(blank.vhca),
            start: if pages.access & access::ZERO_BASED != 0 { 0 } else { iova },
            length: pages.length,
            rights: pages.access | access::LOCAL_READ,
            depth: 0,
            ..blank
        };
        Ok(self.add_key(context, Kind::Mr, key, line))
    }

    pub(super) fn create_mkey(
        &mut self,
        context: Id,
        input: &[u8],
        line: &mut Line,
    ) -> Outcome<Id> {
        kernel_requires(input.len() >= 80, "shorter than a key's context")?;
        let fields = CreateMkey::decode(first(input, ENTRIES_START)?, line);
        let list = input[ENTRIES_START..].chunks_exact(16);
        let list: Vec<_> = list
            .take(fields.translations_octword_actual_size as usize)
            .map(|entry| (get(entry, 0, 32) as u32, get(entry, 32, 32) as u32, get(entry, 64, 64)))
            .collect();
        for (number, (byte_count, key, address)) in list.iter().enumerate() {
            line.raw(format_args!("entry{number}={byte_count:#x}:{key:#x}:{address:#x}"));
        }
        self.check_window(context, &fields, list.len() as u64)?;

        let pd = self.find(context, Kind::Pd, fields.pd)?;
        let vhca = self.contexts[&context].settings.vhca;
        let (mut entries, mut depth) = (Vec::new(), 1);
        for (byte_count, value, address) in list {
            let (key, inner) =
                self.keys.at(vhca, value >> 8).ok_or(unknown("no such inner key"))?;
            let is_alias = matches!(inner.backing, Backing::Alias(_));
            if inner.pd != pd || (inner.value() != value && !is_alias) {
                return Err(unknown("an inner key has another tag or protection domain"));
            }
            depth = depth.max(inner.depth + 1);
            entries.push(Entry { key, tag: value as u8, address, byte_count });
        }
        firmware_requires(depth <= MAX_INDIRECTION, "nested deeper than max_indirection")?;

        let rights = [
            (fields.lr, access::LOCAL_READ),
            (fields.lw, access::LOCAL_WRITE),
            (fields.rr, access::REMOTE_READ),
            (fields.rw, access::REMOTE_WRITE),
            (fields.a, access::ATOMIC),
        ];
        let key = Key {
            vhca,
            index: self.choose_index(context, fields.input_mkey_index as u32)?,
            tag: fields.mkey_7_0 as u8,
            pd,
            start: fields.start_addr,
            length: fields.len,
            rights: rights.iter().map(|&(set, right)| set as u32 * right).sum(),
            depth,
            password: None,
            backing: Backing::Fixed { log_entry_size: fields.log_entity_size as u8, entries },
        };
        Ok(self.add_key(context, Kind::Mkey, key, line).id)
    }

    fn check_window(&self, context: Id, fields: &CreateMkey, present: u64) -> Outcome<()> {
        let settings = &self.contexts[&context].settings;
        let mode = fields.access_mode_4_2 << 2 | fields.access_mode_1_0;
        firmware_requires(mode == MODE_KSM && fields.free == 0, "only KSM keys are modelled")?;
        firmware_requires(settings.ksm, "KSM is not supported")?;
        firmware_requires(fields.qpn == 0xff_ffff, "the key is bound to a queue pair")?;
        let (room, count) =
            (fields.translations_octword_size, fields.translations_octword_actual_size);
        firmware_requires(count <= room, "more entries than translations_octword_size")?;
        firmware_requires(room <= 1 << settings.log_max_entries, "too many entries")?;
        if present < count {
            return Err(Refusal::Firmware(Status::BadInputLength, "the entries are cut short"));
        }
        let log_size = fields.log_entity_size;
        firmware_requires((LOG_MIN_ENTRY_SIZE..=31).contains(&log_size), "bad log_entity_size")?;
        firmware_requires(
            (fields.start_addr % (1 << log_size)).saturating_add(fields.len) <= count << log_size,
            "window size exceed translations_octword_size",
        )?;
        if fields.a == 1 {
            firmware_requires(settings.indirect_atomics, "no atomics through indirect keys")?;
            firmware_requires(fields.start_addr.is_multiple_of(8), "misaligned atomic window")?;
        }
        Ok(())
    }

    fn choose_index(&mut self, context: Id, named: u32) -> Outcome<u32> {
        let settings = &self.contexts[&context].settings;
        if named == 0 {
            return Ok(self.keys.next_index(settings.vhca));
        }
        let reserve = RESERVE_BASE..RESERVE_BASE + (1 << settings.log_reserve);
        firmware_requires(settings.symmetric && reserve.contains(&named), "outside the reserve")?;
        match self.keys.at(settings.vhca, named) {
            Some(_) => Err(Refusal::Firmware(Status::Busy, "the index is taken")),
            None => Ok(named),
        }
    }

    pub(super) fn create_umr_key(&mut self, context: Id, pd: Id, line: &mut Line) -> Outcome {
        *line = Line::new("CREATE_MKEY").field("free", true).field("umr_en", true).field("pd", pd);
        self.require_devx(context)?;
        self.find(context, Kind::Pd, pd)?;
        let key = self.blank_key(context, pd, Backing::Umr(None));
        Ok(self.add_key(context, Kind::Mkey, key, line))
    }

    /// Binds a UMR key to a region and gives it a tag, or with `None` frees it.
    pub(super) fn rebind(
        &mut self,
        (vhca, pd): (u16, Id),
        value: u32,
        binding: Option<(u8, Buffer, u32)>,
    ) -> Result<(), &'static str> {
        let own = |value: u32| self.keys.at(vhca, value >> 8).filter(|(_, key)| key.pd == pd);
        let (id, _) = own(value)
            .filter(|(_, key)| matches!(key.backing, Backing::Umr(_)))
            .ok_or("no such UMR key")?;
        let Some((tag, target, rights)) = binding else {
            self.keys.get_mut(id).backing = Backing::Umr(None);
            self.set_uses(id, vec![pd]);
            return Ok(());
        };
        let Buffer { place, length } = target;
        if length > MAX_BIND {
            return Err("a bind of more than 2 GiB");
        }
        let (region, _) = own(place.key).filter(|it| it.1.depth == 0).ok_or("no such region")?;
        self.keys.resolve((vhca, pd), target, access::LOCAL_READ, &mut Vec::new())?;
        let key = self.keys.get_mut(id);
        (key.tag, key.start, key.length) = (tag, place.address, length);
        key.rights = rights | access::LOCAL_READ;
        let (tag, address, byte_count) = (place.key as u8, place.address, length as u32);
        key.backing = Backing::Umr(Some(Entry { key: region, tag, address, byte_count }));
        self.set_uses(id, vec![pd, region]);
        Ok(())
    }

    pub(super) fn allow_access(
        &mut self,
        context: Id,
        input: &[u8],
        line: &mut Line,
    ) -> Outcome<()> {
        let fields = AllowAccess::decode(&first(input, 64)?[..32], line);
        let password = access_key(input, line);
        let settings = &self.contexts[&context].settings;
        if !settings.export {
            return Err(Refusal::Firmware(Status::BadOpcode, "export is not supported"));
        }
        firmware_requires(fields.object_type == OBJECT_MKEY, "not a key")?;
        let (id, _) = (self.keys.at(settings.vhca, fields.object_id as u32))
            .filter(|(id, _)| self.objects[id].context == context)
            .ok_or(unknown("no such key"))?;
        firmware_requires(self.objects[&id].kind == Kind::Mkey, "only DevX keys can be exported")?;
        self.keys.get_mut(id).password = Some(password);
        Ok(())
    }

    pub(super) fn create_alias(
        &mut self,
        context: Id,
        input: &[u8],
        line: &mut Line,
    ) -> Outcome<Id> {
        let fields = CreateAlias::decode(&first(input, 80)?[..32], line);
        let (password, pd) = (access_key(input, line), get(input, 0x200, 32));
        line.add("pd", pd);
        firmware_requires(self.contexts[&context].settings.export, "aliases are not supported")?;
        firmware_requires(
            fields.obj_type == OBJECT_MKEY && fields.alias_object == 1,
            "not an alias of a key",
        )?;
        let pd = self.find(context, Kind::Pd, pd)?;
        let (target, inner) = (self.keys.at(fields.vhca_id as u16, fields.object_id as u32))
            .ok_or(unknown("that function has no such key"))?;
        firmware_requires(inner.password.is_some(), "the key was not exported")?;
        firmware_requires(inner.password == Some(password), "wrong access key")?;
        let depth = inner.depth;
        let key = Key { depth, ..self.blank_key(context, pd, Backing::Alias(target)) };
        Ok(self.add_key(context, Kind::Alias, key, line).id)
    }
}
