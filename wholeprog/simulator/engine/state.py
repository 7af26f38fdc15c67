"""The structs through which native code and Python see a running launch.

A warp is plain memory, so any instruction boundary is a place to resume and a precise state to report.
A PC is an index into the program's records, not a byte offset.
"""

from __future__ import annotations

from enum import IntEnum, IntFlag, auto

from wholeprog.device import Touch as Touch
from wholeprog.encoding.targets import MAX_BARRIERS, WARP_SIZE, round_up
from wholeprog.figures import ARITHMETIC
from wholeprog.simulator.jit.ir import POINTER, S8, S32, S64, U8, U16, U32, U64, WORDS
from wholeprog.simulator.jit.native.structs import VECTOR_ALIGNMENT, Array, Embedded, Field, Link, Struct

BANKS = 32  # that an instruction can name; a QMD binds the first eight
CONVERGENCE_BARRIERS = 16
OPERAND_FIELDS = 13
OPCODES = 256
STAMP_BYTES = 8  # of a sector, in `Mapping.stamps`
UNIFORM_PREDICATES = 8  # where they start in `Warp.predicates`
UNIFORM_REGISTERS = 272  # with room for a wide operand that starts at the last
PENDING_COPIES = 64
RECENT_MAPPINGS = 32
WARP_TURN = 50_000  # modelled cycles


class Stop(IntEnum):
    """Why native code returned."""

    CONTINUE = 0  # from a routine: nothing is wrong
    # From an instruction, to the scheduler:
    REGROUP = auto()  # the running lanes have exited or now wait
    ARRIVED = auto()  # all the live lanes, together, at a barrier
    YIELD = auto()  # they may be waiting for another thread
    SPINNING = auto()  # for one of another warp
    OUT_OF_FUEL = auto()
    # From the scheduler, to Python:
    FINISHED = auto()
    PAUSED = auto()
    NEEDS_ROOM = auto()  # for more resident blocks
    UNDECODED = auto()
    # Faults:
    ILLEGAL_INSTRUCTION = auto()
    OUT_OF_BOUNDS = auto()
    MISALIGNED = auto()
    BAD_JUMP = auto()
    BAD_BARRIER = auto()
    BAD_BARRIER_THREADS = auto()
    BARRIER_MISMATCH = auto()
    BAD_MASK = auto()
    TRAP = auto()
    DEADLOCK = auto()
    MISUSE = auto()  # `Fault.misuse` says which


class Space(IntEnum):
    GLOBAL = 0
    SHARED = auto()
    LOCAL = auto()
    CONSTANT = auto()
    GENERIC = auto()


# Cooperative groups keep scratch at the start of the reserved shared memory, and clear it with atomics.
LIBRARY_SCRATCH = 0x200


class Order(IntEnum):
    """How an access takes part in races."""

    PLAIN = 0
    STRONG = auto()  # volatile or atomic: two of these never race
    POLL = auto()  # a load that looks plain but spins on a flag or seeds a compare-and-swap
    SIGNAL = auto()  # a plain store that a POLL or a lock's taker may be waiting for
    SEED = auto()  # the load in an atomic that ptxas made of a loop; the swap that follows stands for both


class Mark(IntFlag):
    """What the checks have inferred about an instruction. `checks/marking.py` sets them."""

    LOOKS_AHEAD = auto()  # a load that may fetch the element after the last, only to compare it
    NARROW = auto()  # a strong access whose scope is one block
    LOCK = auto()  # an atomic that tries to take a lock
    CACHED = auto()  # a load that the L1 cache may serve
    ONLY_STORED = auto()  # a load whose value can have no effect but through the thread's own stores
    FRAGMENT = auto()  # a load of a tensor core's operand, or a matrix access
    PRODUCT = auto()  # a store of a tensor core's result
    REPLICA = auto()  # a store of a value that each lane has rounded its own way
    SELECTED = auto()  # a shuffle whose result a lane may drop


class SyncEvent(IntFlag):
    """What an instruction means to the checks, apart from any access that it makes."""

    MEET = auto()  # lanes arrive at a `__syncwarp`, or go on from one
    TOGETHER = auto()  # the lanes that execute it do so in step
    FENCE = auto()
    PUBLISH = auto()  # the fence reaches other blocks
    INVALIDATE = auto()  # of the L1 cache, which is how a fence on the reading side works
    GATHER = auto()  # lanes come to a `__syncthreads`, or to the sync of the warp before it
    BARRIER = auto()  # the `__syncthreads` itself
    EXIT = auto()  # that lanes may reach after one


class Reduction(IntEnum):
    """Of a barrier's votes."""

    NONE = 0
    POPC = auto()
    AND = auto()
    OR = auto()


class Mapping(Struct):
    start = Field(U64)
    length = Field(U64)
    data = Field(POINTER)
    shadow = Field(POINTER)  # with check=True: see `checks/shadow.py`
    stamps = Field(POINTER)  # for each sector, the launches that last read and wrote it, while counting
    mark_places = Field(POINTER)  # for each page and `Touch`, the place of its marks in a footprint's pool
    unwritten = Field(POINTER)  # a bit for each byte that holds nothing yet, once any has been marked so


class RecentMapping(Struct):
    """A copy of what a compiled access needs of the mapping that it used last."""

    start = Field(U64)
    length = Field(U64)
    data = Field(POINTER)


class Pattern(Struct):
    """The addresses that a memory instruction usually forms, as distances from lane 0's."""

    distances = Field(S32.vector(WARP_SIZE))
    samples = Field(U32)
    matches = Field(U32)
    lead = Field(U32)  # of a majority vote


class Record(Struct):
    """One decoded instruction."""

    handler = Field(POINTER)  # `interpret`, or what stands in for it: a compiled chunk, or a count of entries
    interpret = Field(POINTER)  # `execute`, or what counts or checks the instruction first
    execute = Field(POINTER)
    pattern = Link(lambda: Pattern)
    pc = Field(U32)
    countdown = Field(S32)  # entries until a chunk that starts here is hot
    guard = Field(U8)
    guard_flip = Field(S8)
    opcode = Field(U8)
    order = Field(U8)
    flops = Field(U16)
    arithmetic = Field(U8)  # which kind they are
    events = Field(U8)
    unused_words = Field(U8)  # a mask of those that a load fetches and nothing reads
    computed_words = Field(U8)  # see `ordering.computed_words`
    marks = Field(U16)
    fields = Array(U32, OPERAND_FIELDS)


class PendingCopy(Struct):
    """An asynchronous copy that has read global memory and not yet written shared memory."""

    words = Array(WORDS, 4)
    addresses = Field(WORDS)
    record = Link(lambda: Record)
    mask = Field(U32)
    bytes = Field(U32)
    commit = Field(U32)


class Barrier(Struct):
    arrived = Field(U32)  # threads, a whole warp at a time
    expected = Field(U32)
    whole = Field(U32)  # someone gave no count, so warps that have exited are not waited for
    waiting = Field(U32)  # a mask of warps
    reducing = Field(U32)  # those of them that want the result of a vote
    voters = Field(U32)
    votes = Field(U32)


class Block(Struct):
    number = Field(U64)
    position = Array(U32, 3)
    slot = Field(U32)
    live = Field(U32)  # masks of warps
    runnable = Field(U32)
    next_warp = Field(U32)
    barriers_in_use = Field(U32)
    rank = Field(U32)  # in its cluster, whose blocks have consecutive slots in the order of their ranks
    at_cluster_barrier = Field(U32)  # a mask of the warps that wait there
    cluster_arrivals = Field(U32)  # a mask of those that have arrived in this phase of it
    bulk_copies = Field(U32)  # how many have yet to land
    shared = Field(POINTER)
    barriers = Embedded(Barrier, MAX_BARRIERS)


WARPS_AT = round_up(Block.size, VECTOR_ALIGNMENT)  # in a block's slot


class Warp(Struct):
    """Each live lane is in exactly one of `group`, `ready`, `waiting` and `at_barrier`.

    Attributes:
        group: the lanes that run now, at `pc`. Every other lane's PC is in `lane_pc`.
        waiting: lanes at a BSYNC or WARPSYNC. Each waits for its row of `members[lane_barrier]`.
        collecting: those of them that go on together, and then each to its `lane_resume`.
        yielded: lanes that have yielded since they last converged, and `yields` how often.
        leader: the lane whose turn it last was.
        barrier: the one at which lanes are, or MAX_BARRIERS if they disagree. The `barrier_` fields
            have what they bring to it.
    """

    live = Field(U32)
    group = Field(U32)
    pc = Field(U32)
    ready = Field(U32)
    waiting = Field(U32)
    at_barrier = Field(U32)
    collecting = Field(U32)
    yielded = Field(U32)
    yields = Field(U32)
    leader = Field(U32)
    copies_started = Field(U32)
    copies_done = Field(U32)
    commits = Field(U32)
    peer_offset = Field(S64)  # from its block's slot to that of the block whose shared memory it now accesses
    index = Field(U32)
    block = Link(lambda: Block)
    predicates = Array(U32, 2 * UNIFORM_PREDICATES)  # masks; a uniform one is all ones or all zeros
    barrier = Field(U32)
    barrier_threads = Field(U32)  # 0 for the whole block
    barrier_blocks = Field(U32)
    barrier_votes = Field(U32)
    barrier_reduction = Field(U32)
    barrier_result = Field(U32)
    lane_pc = Field(WORDS)
    lane_barrier = Field(WORDS)
    lane_resume = Field(WORDS)
    return_address = Array(WORDS, 2)
    members = Array(WORDS, CONVERGENCE_BARRIERS + 1)  # the last is WARPSYNC's
    uniform = Array(U32, UNIFORM_REGISTERS)
    registers = Array(WORDS, 0)  # as many as the QMD grants


class LaunchState(Struct):
    """What a QMD and the channel's state ask for. The `_at` fields are offsets in a block's slot."""

    records = Link(lambda: Record)
    record_count = Field(U32)
    code_address = Field(U64)
    code_limit = Field(U64)  # bytes, for indirect jumps
    longest_turn = Field(U64)  # of a block, in cycles
    grid = Array(U32, 3)
    blocks = Field(U64)
    threads = Field(U32)
    block_shape = Field(U32)  # see `launches.block_shape`
    warps = Field(U32)
    thread_ids = Field(POINTER)  # for each warp, three vectors
    barrier_count = Field(U32)
    cluster = Array(U32, 3)
    cluster_blocks = Field(U32)
    rank_bits = Field(U32)  # those of a shared address that name a block; 0 in a launch without clusters
    shared_size = Field(U32)
    shared_base = Field(U32)  # where the kernel's own data starts
    shared_floor = Field(U32)  # below it, only LIBRARY_SCRATCH exists
    shared_limit = Field(U32)
    reserved_at = Field(U32)
    local_low = Field(U32)  # local addresses below this are valid, and those from `local_high` up
    local_high = Field(U32)
    shared_window = Field(U64)
    local_window = Field(U64)
    sm_count = Field(U32)
    most_resident = Field(U32)
    warp_bytes = Field(U64)
    local_bytes = Field(U64)  # of one warp
    shared_at = Field(U64)
    local_at = Field(U64)
    copies_at = Field(U64)
    bulk_copies_at = Field(U64)
    checks_at = Field(U64)
    slot_bytes = Field(U64)
    banks = Array(POINTER, BANKS)
    bank_sizes = Array(U32, BANKS)


class Fault(Struct):
    warp = Link(lambda: Warp)
    pc = Field(U32)
    lane = Field(U32)
    value = Field(U64)  # the address, or whatever else was wrong
    space = Field(U32)
    touch = Field(U32)
    bytes = Field(U32)
    misuse = Field(U32)


class Tally(Struct):
    """What is counted only while someone observes."""

    thread_instructions = Field(U64)
    flops = Array(U64, len(ARITHMETIC))
    stamp = Field(U32)  # of this launch
    distinct_sectors = Field(U64)
    bytes = Array(U64, 2 * len(Space))  # read and written, by space
    sectors = Array(U64, 2)
    opcodes = Array(U64, OPCODES)


class Progress(Struct):
    """The blocks of a launch, which its workers share out."""

    next_block = Field(U64)
    stop_block = Field(U64)


class Checker(Struct):
    """One core's part in `check=True`."""

    now = Field(U32)
    entries = Field(POINTER)  # see `checks/entries.py`
    log = Field(POINTER)  # its `FindingLog`
    published = Field(POINTER)
    mark_pool = Field(POINTER)  # null unless footprints are wanted
    locks = Field(POINTER)  # null while the launch has one core
    locks_held = Field(U64)


class Worker(Struct):
    """One core's part in one launch.

    Attributes:
        fuel: modelled cycles left in this warp's turn. `spent` adds up the turns.
        pause_at: return to Python when `spent` passes this.
        watch: why memory accesses take the slow path, as `Watch` flags.
        hot: some chunk wants compiling.
        missed: the last access whose addresses a compiled chunk guessed wrongly, of `misses` such.
        serial: the launch's. Those before `ordered_before`, or from `chain_start` on, ended before it began.
        starved: in a whole round no resident block finished, and no more can become resident.
    """

    # Zero when a launch begins:
    fuel = Field(S64)
    global_bytes = Field(U64)
    bank_conflicts = Field(U64)
    watch = Field(U32)
    spent = Field(U64)
    pause_at = Field(U64)
    last_exit = Field(U64)
    own_next = Field(U64)  # the blocks that this worker has taken
    own_end = Field(U64)
    more_slots = Field(POINTER)
    slots_open = Field(U32)
    resident = Field(U32)
    current_slot = Field(U32)
    turn_yields = Field(U32)
    turn_started = Field(U64)
    round_finished = Field(U32)
    starved = Field(U32)
    hot = Field(U32)
    misses = Field(U32)
    # Kept from one launch to the next:
    standing_watch = Field(U32)
    pages = Field(POINTER)
    first_slot = Field(POINTER)
    start_cycle = Field(U64)
    missed = Link(lambda: Record)
    progress = Link(lambda: Progress)
    checker = Link(lambda: Checker)
    serial = Field(U32)
    ordered_before = Field(U32)
    chain_start = Field(U32)
    launch = Embedded(LaunchState)
    fault = Embedded(Fault)
    tally = Embedded(Tally)
    own_progress = Embedded(Progress)
    recent = Embedded(RecentMapping, RECENT_MAPPINGS)  # by PC; emptied whenever Python has had a turn


class Watch(IntEnum):
    SAMPLE = 1
    COUNT = 2
    CHECK = 4
