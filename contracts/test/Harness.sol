// SPDX-License-Identifier: Apache-2.0
pragma solidity 0.8.39;

import {Federation} from "../Federation.sol";

/// @dev The cheatcodes of Forge that these tests use.
interface IVm {
    function addr(uint256 key) external pure returns (address);
    function assertEq(uint256 left, uint256 right, string calldata what) external pure;
    function assertEq(int256 left, int256 right, string calldata what) external pure;
    function assertEq(bytes calldata left, bytes calldata right, string calldata what) external pure;
    function assertLe(uint256 left, uint256 right, string calldata what) external pure;
    function assume(bool condition) external pure;
    function chainId(uint256 id) external;
    function deal(address account, uint256 balanceWei) external;
    function expectEmit() external;
    function expectPartialRevert(bytes4 selector) external;
    function expectRevert(bytes calldata data) external;
    function getBlockTimestamp() external view returns (uint256);
    function getCode(string calldata artifact) external view returns (bytes memory);
    function prank(address sender) external;
    function sign(uint256 key, bytes32 digest) external pure returns (uint8 v, bytes32 r, bytes32 s);
    function warp(uint256 timestamp) external;
}

/// @dev A federation that this contract owns, with three aggregators, and short ways to act in it.
abstract contract Harness {
    IVm internal constant VM = IVm(address(uint160(uint256(keccak256("hevm cheat code")))));
    uint32 internal constant DEADLINE_S = 60;
    uint32 internal constant LEAVE_DELAY_S = 150;
    uint32 internal constant TIMEOUT_S = 7 days;
    uint96 internal constant STAKE = 1 ether;
    uint96 internal constant REWARD = 2 ether;
    uint96 internal constant POOL = 10 ether;
    int64 internal constant HALVING = 1e9;
    address internal constant A = address(0x1000);
    address internal constant B = address(0x1001);
    address internal constant C = address(0x1002);
    address internal constant D = address(0x1003);
    /// @dev In rising order of address.
    uint256 internal constant KEY_LOW = 2;
    uint256 internal constant KEY_MIDDLE = 3;
    uint256 internal constant KEY_HIGH = 1;

    Federation internal fed;
    /// @dev What the next federation asks for.
    uint96 internal stakeWei = STAKE;

    receive() external payable {}

    /// @dev Two updates are enough for a round.
    function _deploy(uint32 rounds) internal {
        fed = _create(_terms(rounds), _aggregators(3), _cid(0));
    }

    /// @dev From the bytecode that is shipped.
    function _create(
        Federation.Terms memory terms,
        address[] memory aggregators,
        bytes memory model
    ) internal returns (Federation created) {
        bytes memory code = bytes.concat(
            VM.getCode("../ledger/Federation.json"),
            abi.encode(terms, aggregators, _cid(0), model)
        );
        VM.deal(address(this), POOL);
        assembly ("memory-safe") {
            created := create(POOL, add(code, 32), mload(code))
            if iszero(created) {
                returndatacopy(0, 0, returndatasize())
                revert(0, returndatasize())
            }
        }
    }

    /// @dev Round 1 is open, and waits for A, B and C.
    function _begin(uint32 rounds) internal {
        _deploy(rounds);
        for (uint160 i; i < 3; ++i) {
            _admit(address(uint160(A) + i), 100, "peer");
            _join(address(uint160(A) + i), stakeWei);
        }
        fed.start();
    }

    function _admit(address peer, uint32 records, string memory name) internal {
        Federation.Admission[] memory admissions = new Federation.Admission[](1);
        admissions[0] = Federation.Admission(peer, records, name);
        fed.admit(admissions);
    }

    function _join(address peer, uint256 valueWei) internal {
        VM.deal(peer, peer.balance + valueWei);
        VM.prank(peer);
        fed.join{value: valueWei}();
    }

    function _submit(address peer, uint32 round) internal {
        VM.prank(peer);
        fed.submit(round, _cid(uint160(peer)), 4e6);
    }

    function _sitOut(address peer, uint32 round) internal {
        VM.prank(peer);
        fed.sitOut(round);
    }

    function _submitAll(uint32 round) internal {
        _submit(A, round);
        _submit(B, round);
        _submit(C, round);
    }

    function _leave(address peer) internal {
        VM.prank(peer);
        fed.leave();
    }

    function _approve(uint256 key, address leaving, address joining) internal {
        VM.prank(VM.addr(key));
        fed.approve(leaving, joining);
    }

    /// @dev The owner's close, once nothing can hold it up.
    function _closeAfterTimeout() internal {
        _wait(DEADLINE_S + TIMEOUT_S);
        fed.close("done");
    }

    function _withdraw(address account) internal {
        VM.prank(account);
        fed.withdraw();
    }

    function _wait(uint256 timeS) internal {
        VM.warp(VM.getBlockTimestamp() + timeS);
    }

    function _finalize(Federation.Result memory result) internal {
        fed.finalize(result, _quorum(result));
    }

    /// @dev Finalizes, and expects the event with these amounts, one for each of the result's scores and penalties.
    function _finalizeBooking(Federation.Result memory r, uint256[2] memory paid, uint256 burned) internal {
        (uint256[] memory paidWei, uint256[] memory burnedWei) = (
            new uint256[](r.scores.length),
            new uint256[](r.penalties.length)
        );
        for (uint256 i; i < paidWei.length; ++i) paidWei[i] = paid[i];
        if (burnedWei.length > 0) burnedWei[0] = burned;
        bytes[] memory signatures = _quorum(r);
        VM.expectEmit();
        emit Federation.Finalized(r.round, r, paidWei, burnedWei, signatures);
        fed.finalize(r, signatures);
    }

    function _refused(bytes4 selector, bytes memory values) internal {
        VM.expectRevert(bytes.concat(selector, values));
    }

    function _terms(uint32 rounds) internal view returns (Federation.Terms memory) {
        return Federation.Terms(rounds, DEADLINE_S, 2, stakeWei, REWARD, LEAVE_DELAY_S, TIMEOUT_S);
    }

    function _state() internal view returns (Federation.State memory) {
        (, bytes memory data) = address(fed).staticcall(abi.encodeCall(fed.state, ()));
        return abi.decode(data, (Federation.State));
    }

    function _member(address peer) internal view returns (Federation.Member memory) {
        return fed.members(peer);
    }

    function _isAt(Federation.Phase phase, uint32 round) internal view {
        VM.assertEq(abi.encode(_state().phase, _state().round), abi.encode(phase, round), "phase and round");
    }

    function _quorum(Federation.Result memory result) internal view returns (bytes[] memory) {
        return _signedBy(KEY_LOW, KEY_MIDDLE, result);
    }

    /// @dev By two keys, in either order.
    function _signedBy(uint256 a, uint256 b, Federation.Result memory result) internal view returns (bytes[] memory) {
        bytes32 digest = fed.digest(result);
        if (VM.addr(a) > VM.addr(b)) (a, b) = (b, a);
        return _pair(_sign(a, digest), _sign(b, digest));
    }

    function _sign(uint256 key, bytes32 digest) internal pure returns (bytes memory) {
        (uint8 v, bytes32 r, bytes32 s) = VM.sign(key, digest);
        return abi.encodePacked(r, s, v);
    }

    function _pair(bytes memory first, bytes memory second) internal pure returns (bytes[] memory both) {
        both = new bytes[](2);
        (both[0], both[1]) = (first, second);
    }

    /// @dev A new model, with no scores and no penalties.
    function _result(uint32 round) internal pure returns (Federation.Result memory result) {
        (result.round, result.model, result.report) = (round, _cid(round), _cid(0));
    }

    /// @dev With scores for A and B.
    function _scored(uint32 round, int64 a, int64 b) internal pure returns (Federation.Result memory result) {
        result = _result(round);
        result.scores = new Federation.Score[](2);
        (result.scores[0], result.scores[1]) = (Federation.Score(A, a), Federation.Score(B, b));
    }

    function _penalised(uint32 round, address who, bool slash) internal pure returns (Federation.Result memory result) {
        result = _result(round);
        result.penalties = new Federation.Penalty[](1);
        result.penalties[0] = Federation.Penalty(who, slash);
    }

    /// @dev Their keys are 1 to `count`.
    function _aggregators(uint256 count) internal pure returns (address[] memory aggregators) {
        aggregators = new address[](count);
        for (uint256 i; i < count; ++i) aggregators[i] = VM.addr(i + 1);
    }

    function _cid(uint256 content) internal pure returns (bytes memory) {
        return abi.encodePacked(hex"01551220", keccak256(abi.encode(content)));
    }
}
