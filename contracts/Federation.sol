// SPDX-License-Identifier: Apache-2.0
pragma solidity 0.8.39;

/// @title One federation's ledger
/// @notice Records what each peer submitted, books the scores that a quorum of aggregators signed, and pays for them.
/// @dev The balance is always pool + stakes + unclaimed pay. Events alone rebuild the whole history.
/// Slither takes every field of `state` for a time, since one is the deadline. Where its `incorrect-equality` is
/// disabled, the comparison is of phases or round numbers, which are exact.
contract Federation {
    enum Phase {
        Setup,
        Open,
        Closed,
        Ended
    }

    enum Status {
        Unknown,
        Admitted,
        Active,
        Suspended,
        Left
    }

    struct Terms {
        uint32 rounds;
        uint32 deadlineS;
        uint32 minPeers;
        uint96 stakeWei;
        uint96 rewardPerHalvingWei;
        uint32 leaveDelayS;
        uint32 timeoutS;
    }

    struct Admission {
        address peer;
        uint32 records;
        string name;
    }

    /// @dev A peer is expected in round `dueRound` alone. Answering moves that on by one, so a peer that misses a
    /// deadline drops out of later rounds with no loop over members. `dueRound` is 0 only until the first join.
    /// This fills one storage slot, which is what lets one `finalize` pay and penalise a thousand peers.
    struct Account {
        Status status;
        uint8 marks;
        uint16 dueRound;
        int64 score;
        int64 highScore;
        uint96 unclaimedWei;
    }

    /// @dev An account as `members` shows it. `submitted` is of the current round.
    struct Member {
        Status status;
        uint32 dueRound;
        bool submitted;
        int64 score;
        int64 highScore;
        uint96 stakeWei;
        uint96 unclaimedWei;
    }

    /// @dev One storage slot, so that a submission writes only this and its account. `awaited` is 0 unless a round is
    /// open. `TIMEOUT_S` counts from `deadline`, which a join during setup and a late close move to that time.
    struct State {
        Phase phase;
        uint8 idleRounds;
        uint32 round;
        uint32 active;
        uint32 awaited;
        uint32 answered;
        uint32 dueNext;
        uint40 deadline;
    }

    struct Replacement {
        address leaving;
        address joining;
        string reader;
    }

    /// @dev `amount` is in billionths of a halving of the loss.
    struct Score {
        address peer;
        int64 amount;
    }

    /// @dev A penalty suspends a peer that has not left. With `slash`, it also burns the stake.
    struct Penalty {
        address peer;
        bool slash;
    }

    /// @dev What aggregators sign. Both lists are in rising order of address, and name only peers that submitted.
    struct Result {
        uint32 round;
        bytes model;
        bytes report;
        Score[] scores;
        Penalty[] penalties;
    }

    uint256 public constant FORMAT = 1;
    uint256 public constant HALVING = 1e9;
    uint256 public constant MAX_IDLE_ROUNDS = 3;
    uint256 private constant CID_BYTES = 36;
    uint256 private constant MAX_NAME_BYTES = 64;
    uint256 private constant MAX_REASON_BYTES = 512;
    uint256 private constant MAX_READER_BYTES = 128;
    // An account's marks: it holds `STAKE_WEI`; it submitted to the round before its `dueRound`.
    uint8 private constant STAKED = 1;
    uint8 private constant SUBMITTED = 2;

    bytes32 private constant DOMAIN_TYPE =
        keccak256("EIP712Domain(string name,string version,uint256 chainId,address verifyingContract)");
    bytes32 private constant SCORE_TYPE = keccak256("Score(address peer,int64 amount)");
    bytes32 private constant PENALTY_TYPE = keccak256("Penalty(address peer,bool slash)");
    bytes32 private constant RESULT_TYPE =
        keccak256(
            "Result(uint32 round,bytes model,bytes report,Score[] scores,Penalty[] penalties)"
            "Penalty(address peer,bool slash)Score(address peer,int64 amount)"
        );

    address public immutable OWNER;
    uint256 public immutable FIRST_BLOCK;
    uint256 public immutable QUORUM;
    uint32 public immutable ROUNDS;
    uint32 public immutable DEADLINE_S;
    uint32 public immutable MIN_PEERS;
    uint96 public immutable STAKE_WEI;
    uint96 public immutable REWARD_PER_HALVING_WEI;
    uint32 public immutable LEAVE_DELAY_S;
    uint32 public immutable TIMEOUT_S;

    State public state;
    uint96 public poolWei;
    // These four share the pool's slot, which `finalize` reads anyway.
    /// @dev All that the pool was ever given. No claim can be more.
    uint96 private fundedWei;
    bool private closing;
    bool private replacing;
    uint48 private replacements;
    /// @notice The current model's CID.
    bytes public model;
    mapping(address account => Account) private accounts;
    mapping(address account => bool) public isAggregator;
    /// @dev Set from `leave` until the next `join`, so that reinstating a peer cannot lock its stake again.
    mapping(address peer => uint40) private unlockAt;
    Replacement private queued;
    mapping(bytes32 proposal => uint256) private approvals;
    mapping(bytes32 proposal => mapping(address aggregator => bool)) private hasApproved;

    event Created(uint256 format, address owner, Terms terms, address[] aggregators, bytes plan, bytes model);
    event Funded(address indexed sender, uint256 amountWei);
    event Admitted(address indexed peer, uint32 records, string name);
    event Joined(address indexed peer, uint32 dueRound, uint256 addedStakeWei);
    event RoundOpened(uint32 indexed round, uint40 deadline);
    event Submitted(uint32 indexed round, address indexed peer, bytes cid, uint32 microEpsilon);
    event SatOut(uint32 indexed round, address indexed peer);
    event RoundClosed(uint32 indexed round);
    event Voted(Result result, bytes signature);
    /// @dev `paidWei` goes with the result's scores, and `burnedWei` with its penalties.
    event Finalized(uint32 indexed round, Result result, uint256[] paidWei, uint256[] burnedWei, bytes[] signatures);
    event Reinstated(address indexed peer);
    event Named(address indexed account, string name);
    event Left(address indexed peer, uint40 unlockAt);
    event Approved(address indexed aggregator, address leaving, address joining);
    event ReplacementQueued(address leaving, address joining, string reader);
    event Replaced(address leaving, address joining, string reader);
    event Closing(string reason);
    event Ended(string reason, uint256 refundWei);
    event Withdrawn(address indexed account, uint256 payWei, uint256 stakeWei);

    error BadTerms();
    error NotOwner(address caller);
    error NotAggregator(address account);
    error WrongPhase(Phase phase);
    error WrongRound(uint32 given, uint32 current);
    error WrongStatus(address peer, Status status);
    error WrongStake(uint256 givenWei, uint256 neededWei);
    error BadAdmission(address peer);
    error BadLength(uint256 length);
    error AlreadyExpected(address peer);
    error AlreadyAnswered(address peer);
    error DidNotSubmit(address peer);
    error TooFewPeers(uint32 count, uint32 needed);
    error BeforeDeadline(uint40 deadline);
    error NoQuorum(uint256 signatures, uint256 needed);
    error OutOfOrder(address account);
    error BadReplacement(address leaving, address joining);
    error ReplacementPending(address leaving, address joining);
    error PoolTooLarge(uint256 fundedWei);
    error NothingToWithdraw();
    error TransferFailed(address to);

    modifier onlyOwner() {
        require(msg.sender == OWNER, NotOwner(msg.sender));
        _;
    }

    /// @notice The value sent is the pool. `plan` and `firstModel` are CIDs.
    constructor(Terms memory terms, address[] memory aggregators, bytes memory plan, bytes memory firstModel) payable {
        require(terms.rounds > 0 && terms.deadlineS > 0 && terms.minPeers > 0 && aggregators.length > 0, BadTerms());
        require(terms.timeoutS > 0 && plan.length == CID_BYTES && firstModel.length == CID_BYTES, BadTerms());
        require(terms.rounds < type(uint16).max, BadTerms());
        for (uint256 i; i < aggregators.length; ++i) {
            require(aggregators[i] != address(0) && !isAggregator[aggregators[i]], BadTerms());
            isAggregator[aggregators[i]] = true;
        }
        OWNER = msg.sender;
        FIRST_BLOCK = block.number;
        QUORUM = aggregators.length / 2 + 1;
        ROUNDS = terms.rounds;
        DEADLINE_S = terms.deadlineS;
        MIN_PEERS = terms.minPeers;
        STAKE_WEI = terms.stakeWei;
        REWARD_PER_HALVING_WEI = terms.rewardPerHalvingWei;
        LEAVE_DELAY_S = terms.leaveDelayS;
        TIMEOUT_S = terms.timeoutS;
        model = firstModel;
        emit Created(FORMAT, msg.sender, terms, aggregators, plan, firstModel);
        fund();
    }

    // The owner

    /// @notice Lets peers join. `records` caps the weight that each can claim.
    function admit(Admission[] calldata admissions) external onlyOwner {
        require(state.phase != Phase.Ended, WrongPhase(state.phase));
        for (uint256 i; i < admissions.length; ++i) {
            Admission calldata admission = admissions[i];
            Account storage member = accounts[admission.peer];
            require(member.status == Status.Unknown, WrongStatus(admission.peer, member.status));
            require(admission.peer != address(0) && admission.records > 0, BadAdmission(admission.peer));
            require(bytes(admission.name).length <= MAX_NAME_BYTES, BadLength(bytes(admission.name).length));
            member.status = Status.Admitted;
            emit Admitted(admission.peer, admission.records, admission.name);
        }
    }

    /// @notice Names an aggregator, an auditor or the owner. A peer keeps the name that it was admitted with.
    function setName(address account, string calldata name) external onlyOwner {
        require(accounts[account].status == Status.Unknown, WrongStatus(account, accounts[account].status));
        require(bytes(name).length <= MAX_NAME_BYTES, BadLength(bytes(name).length));
        emit Named(account, name);
    }

    /// @notice Opens the first round.
    function start() external onlyOwner {
        require(state.phase == Phase.Setup, WrongPhase(state.phase));
        require(state.active >= MIN_PEERS, TooFewPeers(state.active, MIN_PEERS));
        _openRound();
    }

    /// @notice Lets a peer that was suspended, or that left, join again.
    function reinstate(address peer) external onlyOwner {
        Status status = accounts[peer].status;
        require(status == Status.Suspended || status == Status.Left, WrongStatus(peer, status));
        accounts[peer].status = Status.Admitted;
        emit Reinstated(peer);
    }

    /// @notice Replaces an aggregator when the next round opens, or at once in setup. A quorum of the current
    /// aggregators must have approved this pair since the last replacement took effect.
    /// @param reader The age recipient that updates are sealed to from then on.
    function replace(address leaving, address joining, string calldata reader) external onlyOwner {
        uint256 count = approvals[_proposal(leaving, joining)];
        require(!replacing, ReplacementPending(queued.leaving, queued.joining));
        require(count >= QUORUM, NoQuorum(count, QUORUM));
        require(bytes(reader).length > 0 && bytes(reader).length <= MAX_READER_BYTES, BadLength(bytes(reader).length));

        replacing = true;
        queued = Replacement(leaving, joining, reader);
        emit ReplacementQueued(leaving, joining, reader);
        // slither-disable-next-line incorrect-equality
        if (state.phase == Phase.Setup) _replace();
    }

    /// @notice Ends the federation early. While a round can still be paid for, that round's `finalize` ends it. This
    /// covers a round with no update yet, since the owner may see an upload before its transaction.
    /// Once nothing has moved for `TIMEOUT_S`, it ends at once, and any peer that ever joined may call this too.
    /// So lost aggregators or a lost owner cannot lock the money in.
    /// @param reason Not empty, since that would say that every round was done. A peer's is recorded as "abandoned".
    function close(string calldata reason) external {
        State memory s = state;
        bool abandoned = block.timestamp >= s.deadline + TIMEOUT_S;
        require(msg.sender == OWNER || (abandoned && accounts[msg.sender].dueRound > 0), NotOwner(msg.sender));
        require(s.phase != Phase.Ended, WrongPhase(s.phase));
        require(bytes(reason).length > 0 && bytes(reason).length <= MAX_REASON_BYTES, BadLength(bytes(reason).length));

        // In an open round, the peers that are due next are the active ones that have answered.
        uint32 mayStillAnswer = block.timestamp < s.deadline ? s.active - s.dueNext : 0;
        // slither-disable-next-line incorrect-equality
        bool stuck = s.phase == Phase.Open && s.answered + mayStillAnswer < MIN_PEERS;
        // slither-disable-next-line incorrect-equality
        if (s.phase == Phase.Setup || stuck || abandoned) {
            _end(msg.sender == OWNER ? string(reason) : "abandoned");
        } else {
            closing = true;
            emit Closing(reason);
        }
    }

    // Peers

    /// @notice Says that the caller is here: after admission, reinstatement or a missed deadline.
    /// The value sent must bring its stake to exactly `STAKE_WEI`.
    function join() external payable {
        State memory s = state;
        Account storage member = accounts[msg.sender];
        require(s.phase != Phase.Ended, WrongPhase(s.phase));
        if (member.status == Status.Admitted) {
            member.status = Status.Active;
            ++s.active;
        } else {
            require(member.status == Status.Active, WrongStatus(msg.sender, member.status));
            // slither-disable-next-line incorrect-equality
            require(member.dueRound < s.round + (s.phase == Phase.Open ? 0 : 1), AlreadyExpected(msg.sender));
        }
        require(msg.value == STAKE_WEI - _stakeWei(member), WrongStake(msg.value, STAKE_WEI - _stakeWei(member)));

        if (member.dueRound > 0) delete unlockAt[msg.sender]; // A first join need not touch a second slot.
        bool dueLater = member.dueRound > s.round;
        member.marks = dueLater ? member.marks | STAKED : STAKED;
        // slither-disable-next-line incorrect-equality
        if (s.phase == Phase.Open && !dueLater) {
            member.dueRound = uint16(s.round);
            ++s.awaited;
        } else {
            member.dueRound = uint16(s.round + 1);
            ++s.dueNext;
        }
        // slither-disable-next-line incorrect-equality
        if (s.phase == Phase.Setup) s.deadline = uint40(block.timestamp);
        state = s;
        emit Joined(msg.sender, member.dueRound, msg.value);
    }

    /// @notice Publishes the caller's update, once a round. The last expected answer closes the round.
    /// @param microEpsilon The privacy that the peer says it has spent on this federation so far, in millionths.
    function submit(uint32 round, bytes calldata cid, uint32 microEpsilon) external {
        require(cid.length == CID_BYTES, BadLength(cid.length));
        bool last = _answer(round, SUBMITTED);
        emit Submitted(round, msg.sender, cid, microEpsilon);
        if (last) _closeRound(round);
    }

    /// @notice Answers a round with no update, so that nobody waits for the caller. It is awaited in the next round.
    /// This counts towards `MIN_PEERS`, so a round that too many sit out closes, and leaves the model as it is.
    function sitOut(uint32 round) external {
        bool last = _answer(round, 0);
        emit SatOut(round, msg.sender);
        if (last) _closeRound(round);
    }

    /// @notice Takes the caller out of the rounds, and frees its stake after `LEAVE_DELAY_S`. An update that it has
    /// submitted is still scored, paid for or penalised.
    function leave() external {
        State storage s = state;
        Account storage member = accounts[msg.sender];
        Status status = member.status;
        require(s.phase != Phase.Ended, WrongPhase(s.phase));
        require(status == Status.Active || status == Status.Suspended, WrongStatus(msg.sender, status));

        if (status == Status.Active) {
            --s.active;
            if (member.dueRound > s.round) --s.dueNext;
            // slither-disable-next-line incorrect-equality
            else if (member.dueRound == s.round && s.phase == Phase.Open) --s.awaited;
        }
        member.status = Status.Left;
        unlockAt[msg.sender] = uint40(block.timestamp + LEAVE_DELAY_S);
        emit Left(msg.sender, unlockAt[msg.sender]);
        if (s.phase == Phase.Open && s.awaited == 0 && s.answered >= MIN_PEERS) _closeRound(s.round);
    }

    // Aggregators

    /// @notice Agrees that the owner may replace one aggregator with another. Repeating it adds nothing.
    function approve(address leaving, address joining) external {
        require(isAggregator[msg.sender], NotAggregator(msg.sender));
        bytes32 proposal = _proposal(leaving, joining);
        require(isAggregator[leaving], NotAggregator(leaving));
        require(joining != address(0) && !isAggregator[joining], BadReplacement(leaving, joining));

        if (!hasApproved[proposal][msg.sender]) ++approvals[proposal];
        hasApproved[proposal][msg.sender] = true;
        emit Approved(msg.sender, leaving, joining);
    }

    /// @notice Passes a signed result to the other aggregators when their Raft leader does not. It books nothing.
    function vote(Result calldata result, bytes calldata signature) external {
        require(isAggregator[msg.sender], NotAggregator(msg.sender));
        _expect(result.round, Phase.Closed);
        emit Voted(result, signature);
    }

    // Anyone

    /// @notice Closes a round whose deadline has passed with enough answers in.
    function closeRound(uint32 round) external {
        State storage s = _expect(round, Phase.Open);
        require(block.timestamp >= s.deadline, BeforeDeadline(s.deadline));
        require(s.answered >= MIN_PEERS, TooFewPeers(s.answered, MIN_PEERS));
        _closeRound(round);
    }

    /// @notice Books a closed round's result, then opens the next round or ends the federation.
    /// @param signatures EIP-712 signatures of `result` from a majority of aggregators, in rising order of signer.
    function finalize(Result calldata result, bytes[] calldata signatures) external {
        State storage s = _expect(result.round, Phase.Closed);
        require(result.model.length == CID_BYTES, BadLength(result.model.length));
        require(result.report.length == CID_BYTES, BadLength(result.report.length));
        _checkQuorum(digest(result), signatures);

        uint256[] memory paidWei = _pay(result.round, result.scores);
        (uint256[] memory lostWei, uint256 burnedWei) = _penalise(result.round, result.penalties);
        uint8 idleRounds = keccak256(result.model) == keccak256(model) ? s.idleRounds + 1 : 0;
        s.idleRounds = idleRounds;
        model = result.model;
        emit Finalized(result.round, result, paidWei, lostWei, signatures);

        if (closing && result.round < ROUNDS) {
            _end("closed by the owner");
        } else if (idleRounds == MAX_IDLE_ROUNDS || idleRounds == ROUNDS) {
            _end("too few usable updates");
        } else if (result.round == ROUNDS) {
            _end("");
        } else {
            _openRound();
        }
        if (burnedWei > 0) _send(address(0), burnedWei);
    }

    /// @notice Sends the caller its unclaimed pay, and its stake once the federation has ended or its leave is over.
    function withdraw() external {
        Account storage member = accounts[msg.sender];
        uint256 payWei = member.unclaimedWei;
        uint96 stakeWei = _isStakeFree(msg.sender) ? _stakeWei(member) : 0;
        require(payWei + stakeWei > 0, NothingToWithdraw());

        member.unclaimedWei = 0;
        if (stakeWei > 0) member.marks &= ~STAKED;
        emit Withdrawn(msg.sender, payWei, stakeWei);
        _send(msg.sender, payWei + stakeWei);
    }

    /// @notice Adds the value sent to the pool. What is not earned goes to the owner at the end.
    function fund() public payable {
        require(state.phase != Phase.Ended, WrongPhase(state.phase));
        uint256 total = fundedWei + msg.value;
        require(total <= type(uint96).max, PoolTooLarge(total));
        (fundedWei, poolWei) = (uint96(total), poolWei + uint96(msg.value));
        emit Funded(msg.sender, msg.value);
    }

    /// @notice What the contract holds on an account.
    function members(address account) external view returns (Member memory) {
        Account storage a = accounts[account];
        bool submitted = _submitted(a, state.round);
        return Member(a.status, a.dueRound, submitted, a.score, a.highScore, _stakeWei(a), a.unclaimedWei);
    }

    /// @notice The EIP-712 digest that aggregators sign. It names this chain and this contract.
    function digest(Result calldata result) public view returns (bytes32) {
        (Score[] calldata scored, Penalty[] calldata penalised) = (result.scores, result.penalties);
        bytes32[] memory scores = new bytes32[](scored.length);
        for (uint256 i; i < scored.length; ++i) {
            Score calldata entry = scored[i];
            scores[i] = _hash(SCORE_TYPE, entry.peer, entry.amount);
        }
        bytes32[] memory penalties = new bytes32[](penalised.length);
        for (uint256 i; i < penalised.length; ++i) {
            Penalty calldata entry = penalised[i];
            penalties[i] = _hash(PENALTY_TYPE, entry.peer, entry.slash ? int256(1) : int256(0));
        }
        bytes32 domain = keccak256(
            abi.encode(DOMAIN_TYPE, keccak256("fedledger"), keccak256("1"), block.chainid, address(this))
        );
        bytes32 body = keccak256(
            abi.encode(
                RESULT_TYPE,
                result.round,
                keccak256(result.model),
                keccak256(result.report),
                keccak256(abi.encodePacked(scores)),
                keccak256(abi.encodePacked(penalties))
            )
        );
        return keccak256(abi.encodePacked("\x19\x01", domain, body));
    }

    // Internals

    function _openRound() private {
        if (replacing) _replace();
        State memory s = state;
        (s.phase, s.awaited, s.answered, s.dueNext) = (Phase.Open, s.dueNext, 0, 0);
        ++s.round;
        s.deadline = uint40(block.timestamp + DEADLINE_S);
        state = s;
        emit RoundOpened(s.round, s.deadline);
    }

    /// @dev Counts the caller's one answer to the open round, and says whether the round is complete with it.
    function _answer(uint32 round, uint8 mark) private returns (bool) {
        State storage s = _expect(round, Phase.Open);
        Account storage member = accounts[msg.sender];
        require(member.status == Status.Active, WrongStatus(msg.sender, member.status));
        require(member.dueRound <= round, AlreadyAnswered(msg.sender));

        if (member.dueRound == round) --s.awaited;
        (member.dueRound, member.marks) = (uint16(round + 1), (member.marks & STAKED) | mark);
        (s.answered, s.dueNext) = (s.answered + 1, s.dueNext + 1);
        return s.awaited == 0 && s.answered >= MIN_PEERS;
    }

    function _closeRound(uint32 round) private {
        (state.phase, state.awaited) = (Phase.Closed, 0);
        if (block.timestamp > state.deadline) state.deadline = uint40(block.timestamp);
        emit RoundClosed(round);
    }

    function _replace() private {
        Replacement memory replacement = queued;
        (isAggregator[replacement.leaving], isAggregator[replacement.joining]) = (false, true);
        replacing = false;
        ++replacements;
        emit Replaced(replacement.leaving, replacement.joining, replacement.reader);
    }

    /// @dev An empty reason means that every round was done.
    function _end(string memory reason) private {
        uint96 refundWei = poolWei;
        (state.phase, state.awaited) = (Phase.Ended, 0);
        poolWei = 0;
        accounts[OWNER].unclaimedWei += refundWei;
        emit Ended(reason, refundWei);
    }

    /// @dev Pays for each rise of a running score above its previous high. A pool that falls short is shared pro rata.
    /// Both divisions round down, in the pool's favour.
    function _pay(uint32 round, Score[] calldata scores) private returns (uint256[] memory paidWei) {
        paidWei = new uint256[](scores.length);
        uint256 totalWei = 0;
        address previous = address(0);
        for (uint256 i; i < scores.length; ++i) {
            Score calldata entry = scores[i];
            address peer = entry.peer;
            Account storage member = _submitter(round, peer, previous);
            previous = peer;
            (int64 score, int64 highScore) = (member.score, member.highScore);
            score += entry.amount;
            if (score > highScore) {
                totalWei += paidWei[i] = (uint256(uint64(score - highScore)) * REWARD_PER_HALVING_WEI) / HALVING;
                highScore = score;
            }
            (member.score, member.highScore) = (score, highScore);
        }
        uint256 availableWei = poolWei;
        uint256 leftWei = availableWei;
        for (uint256 i; i < scores.length; ++i) {
            uint256 amountWei = paidWei[i];
            if (amountWei == 0) continue;
            if (totalWei > availableWei) paidWei[i] = amountWei = (amountWei * availableWei) / totalWei;
            leftWei -= amountWei;
            accounts[scores[i].peer].unclaimedWei += uint96(amountWei);
        }
        poolWei = uint96(leftWei);
    }

    function _penalise(
        uint32 round,
        Penalty[] calldata penalties
    ) private returns (uint256[] memory lostWei, uint256 burnedWei) {
        lostWei = new uint256[](penalties.length);
        address previous = address(0);
        uint256 suspended = 0;
        for (uint256 i; i < penalties.length; ++i) {
            Penalty calldata entry = penalties[i];
            address peer = entry.peer;
            Account storage member = _submitter(round, peer, previous);
            previous = peer;
            (Status status, uint8 marks) = (member.status, member.marks);
            if (entry.slash && marks & STAKED > 0) {
                burnedWei += lostWei[i] = STAKE_WEI;
                marks &= ~STAKED;
            }
            if (status == Status.Active) ++suspended;
            (member.status, member.marks) = (status == Status.Left ? status : Status.Suspended, marks);
        }
        // Each has submitted, and so was due next.
        (state.active, state.dueNext) = (state.active - uint32(suspended), state.dueNext - uint32(suspended));
    }

    function _send(address to, uint256 amountWei) private {
        // Money goes only to a caller, as its own claim that is already booked as paid, or to address 0 to be burned.
        // slither-disable-next-line arbitrary-send-eth
        (bool sent, ) = to.call{value: amountWei}("");
        require(sent, TransferFailed(to));
    }

    function _expect(uint32 round, Phase phase) private view returns (State storage s) {
        s = state;
        require(round == s.round, WrongRound(round, s.round));
        require(s.phase == phase, WrongPhase(s.phase));
    }

    /// @dev A stake answers for an update until that update's round is finalized, so leaving cannot dodge a slash.
    function _isStakeFree(address peer) private view returns (bool) {
        State storage s = state;
        if (s.phase == Phase.Ended) return true;
        return !_submitted(accounts[peer], s.round) && unlockAt[peer] > 0 && block.timestamp >= unlockAt[peer];
    }

    /// @dev The key that approvals are kept under. Each replacement changes it, and so voids all earlier ones.
    function _proposal(address leaving, address joining) private view returns (bytes32) {
        require(state.phase != Phase.Ended, WrongPhase(state.phase));
        return keccak256(abi.encode(replacements, leaving, joining));
    }

    function _submitter(uint32 round, address peer, address previous) private view returns (Account storage member) {
        require(peer > previous, OutOfOrder(peer));
        member = accounts[peer];
        require(_submitted(member, round), DidNotSubmit(peer));
    }

    /// @dev `round` must be the current one.
    function _submitted(Account storage member, uint32 round) private view returns (bool) {
        (uint8 marks, uint16 dueRound) = (member.marks, member.dueRound);
        return marks & SUBMITTED > 0 && dueRound > round;
    }

    function _stakeWei(Account storage member) private view returns (uint96) {
        return member.marks & STAKED > 0 ? STAKE_WEI : 0;
    }

    /// @dev Signers must rise, so none counts twice, whichever of a signature's two forms it comes in.
    function _checkQuorum(bytes32 signed, bytes[] calldata signatures) private view {
        require(signatures.length >= QUORUM, NoQuorum(signatures.length, QUORUM));
        address previous = address(0);
        for (uint256 i; i < signatures.length; ++i) {
            bytes calldata signature = signatures[i];
            require(signature.length == 65, BadLength(signature.length));
            (bytes32 r, bytes32 s) = abi.decode(signature, (bytes32, bytes32));
            address signer = ecrecover(signed, uint8(signature[64]), r, s);
            require(isAggregator[signer], NotAggregator(signer));
            require(signer > previous, OutOfOrder(signer));
            previous = signer;
        }
    }

    /// @dev `keccak256(abi.encode(kind, peer, value))`, but it keeps no memory, whose price grows with its square.
    function _hash(bytes32 kind, address peer, int256 value) private pure returns (bytes32 hash) {
        // solhint-disable-next-line no-inline-assembly
        assembly ("memory-safe") {
            let free := mload(0x40)
            mstore(free, kind)
            mstore(add(free, 0x20), peer)
            mstore(add(free, 0x40), value)
            hash := keccak256(free, 0x60)
        }
    }
}
